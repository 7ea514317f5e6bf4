"""Saving a job's training state with no help from its script, and loading it again.

`checkpointer` decides when, `inventory` and `contents` what, `folders` where, and `saving` does it.
"""
