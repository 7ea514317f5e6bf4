"""GPU readers: one file a vendor, and the probe process that makes the driver calls that can hang."""
