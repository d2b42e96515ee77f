"""The built-in rules. Each module lists its own in `RULES`."""
