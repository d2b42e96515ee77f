"""Finds the nodes that make a model wrong on a device, and why. Start reading at `diagnose.py`."""
