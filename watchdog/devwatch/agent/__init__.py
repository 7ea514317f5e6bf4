"""The part of devwatch that runs inside the job, on the job's own Python (3.10 or later) and torch.

It needs only the standard library, never initialises a device, and never lets its own fault reach the job.
"""
