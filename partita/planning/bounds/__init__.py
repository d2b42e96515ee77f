"""Proved lower bounds on a plan's objective.

Each leaves out what only makes a plan slower, such as waking threads, so none is above the simulator's time.
"""
