"""Launching, finding and signalling process trees, and the supervisor's end of the agent's socket."""
