"""`exec`'s own part: starting the job, forwarding signals to it, and the run's folder."""
