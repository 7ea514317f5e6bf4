"""What scripts and servers call, with no supervisor. It needs only the standard library and Python 3.10."""
