"""Finding, measuring and signalling the process trees of jobs."""
