"""Readers of memory pools, one file a backend. They only read, and report what they cannot as unknown."""
