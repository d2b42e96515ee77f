"""Proved lower bounds on a plan's objective."""
