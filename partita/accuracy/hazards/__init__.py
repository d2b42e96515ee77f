"""Finds what must stay off a device that narrows, whatever the samples show. `analysis.py` is the entry.

The model becomes one flat graph (`dataflow.py`). Interval analysis bounds its integers (`bounds.py`), and walks
from there find the integers that don't fit (`wide_integers.py`) and the floats that decide (`decisions.py`).
"""
