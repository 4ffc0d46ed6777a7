"""Benches that anyone can run: `python -m bench crash` and `python -m bench speed`."""
