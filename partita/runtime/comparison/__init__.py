"""Compares outputs with those of a reference. Every check of numbers in Partita goes through `compare`."""
