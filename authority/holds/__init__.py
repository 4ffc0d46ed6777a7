"""Leases that are renewed in the background for the length of a block."""
