"""The user's directories: the default book, scopes from the root, and pinned files."""
