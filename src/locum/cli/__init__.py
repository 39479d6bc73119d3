"""The command line: it parses arguments, and shows progress and messages."""
