"""Looking inside a job that has run out of memory, or has spilled. Only `usual_step` runs in a healthy one."""
