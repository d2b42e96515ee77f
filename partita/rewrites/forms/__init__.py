"""Gives a node a form that meets a device's conditions: the same operator, on tensors of other shapes or types.

`search.py` finds forms that the device accepts, among those of `ranks.py` and `operands.py`. It works on planning nodes
alone, so a try costs no inference. `builder.py` puts Reshapes and Casts around the form, and `cancel_pairs.py` removes
those that undo each other in the whole model.
"""
