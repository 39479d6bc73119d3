"""Plain modules: no files and no settings objects."""
