"""The processes that do the work which is slow or may crash."""
