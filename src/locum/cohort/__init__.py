"""The table of cases, its patients and folds, and the cache of preprocessed scans."""
