"""The one path by which jobs reach the store, and the threads that serve it."""
