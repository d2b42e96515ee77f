"""Rewrites nodes with other operators, so that a device which refuses them can run them.

A node is copied out of its model as an `Excerpt`. The `Rewriter` applies rules (`rules/`) to that until the device
accepts every new node, and checks the result against the original. That gives an `Expansion`, which becomes a
`Replacement` in the model's own names. `choice/` decides which of those make the plan better.

`rescaling/` is a pass before all that, for a device whose type can't hold the model's values.
"""
