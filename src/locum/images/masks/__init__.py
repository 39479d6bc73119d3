"""Mask files: label maps, DICOM SEG, RTSTRUCT, 3D Slicer's segmentations, and folders of structures."""

from locum.images.masks.label_maps import MAX_LABELS, drawn_slices
from locum.images.masks.reading import mask_digest, read_mask

__all__ = ["MAX_LABELS", "drawn_slices", "mask_digest", "read_mask"]
