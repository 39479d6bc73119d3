"""DICOM support: parse headers into frames, group frames into stacks, read a stack as a scan, and write DICOM SEG."""
