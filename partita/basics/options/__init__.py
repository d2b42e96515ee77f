"""How options are declared, and how their values are read. Only `parsing` imports pydantic, which `--help` skips."""
