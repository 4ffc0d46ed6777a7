"""The tables of a state on disk, so that opening a book need not fold it all."""
