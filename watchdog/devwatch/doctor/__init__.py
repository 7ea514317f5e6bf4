"""`devwatch doctor`: what this machine and an interpreter's torch can do, what is wrong, and the fix."""
