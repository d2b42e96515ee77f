"""Weights that the model computes from other weights."""
