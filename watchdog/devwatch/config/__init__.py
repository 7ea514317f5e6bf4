"""The TOML config: its values, schema, loading, watching and writing."""
