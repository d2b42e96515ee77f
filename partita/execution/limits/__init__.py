"""Holds requests to the instances' `max_memory_bytes`, at whatever sizes they come."""
