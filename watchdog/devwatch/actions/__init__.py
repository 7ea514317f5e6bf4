"""What devwatch can do, one small file an action. They do what they are told, within a deadline."""
