"""The saved model: loading, migration, prediction and export. Nothing outside this package parses model.json."""
