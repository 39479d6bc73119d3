"""Metrics, confidence intervals and significance tests, computed from plain arrays."""
