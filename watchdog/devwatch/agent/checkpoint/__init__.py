"""Saving a job's training state with no help from its script, and loading it again.

`checkpointer` decides when, `state` and `contents` what, `folders` where, and `saving` does it.
"""
