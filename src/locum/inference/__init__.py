"""Sliding windows, test-time augmentation, post-processing and out-of-distribution checks, without PyTorch."""
