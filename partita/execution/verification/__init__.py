"""Checks a bundle against the whole model."""
