"""Plain PyTorch modules, which read no files and know nothing of settings or plans."""
