"""A server's work: worker processes, requests that are computed once, and jobs that survive a restart."""
