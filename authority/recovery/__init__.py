"""Copying, moving, restoring and repairing a book."""
