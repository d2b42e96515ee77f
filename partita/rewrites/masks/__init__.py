"""Turns indexing by a boolean mask, whose sizes depend on the data, into arithmetic on fixed shapes."""
