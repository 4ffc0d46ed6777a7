"""The file store: a directory of segments."""
