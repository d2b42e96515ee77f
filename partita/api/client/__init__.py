"""Partitions through a server."""
