"""Runs arms over folds, and writes the run folder."""
