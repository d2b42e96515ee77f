"""Finds the type, the shape and, for shape arithmetic, the value of every tensor. Start reading at `inference.py`."""
