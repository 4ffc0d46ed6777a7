"""Reading a journal offline: verify, log, state, explain and report."""
