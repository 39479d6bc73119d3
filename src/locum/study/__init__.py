"""The plan, the run folder, and arms over folds."""
