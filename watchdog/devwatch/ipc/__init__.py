"""The supervisor's Unix socket, and who may say what on it."""
