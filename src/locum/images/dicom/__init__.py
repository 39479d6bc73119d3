"""DICOM: headers to frames, frames to stacks, a stack to a scan, and a mask back to a segmentation."""
