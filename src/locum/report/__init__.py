"""metrics.json to HTML."""
