"""Computes a model on the CPU as a device that narrows numbers would."""
