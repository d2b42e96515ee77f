"""Partition requests that are computed once, and jobs that survive a restart."""
