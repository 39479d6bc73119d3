"""Turns metrics.json into HTML pages and the model card."""
