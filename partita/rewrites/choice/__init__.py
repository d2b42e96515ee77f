"""Chooses which rewrites make a plan better."""
