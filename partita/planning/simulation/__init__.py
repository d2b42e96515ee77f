"""The cost model: how a layout's times and memory add up.

Each term has one owner, from which the searches, the bounds and the advice take it too:

- The times of nodes, moves and launches are the tables of an `Instance`.
- What overlapping costs, in shared cores and in waking threads, is in `overlap`.
- The sizes of weights, tensors and state are in `Topology`. `IndexedProblem` has those that depend on the device.
- How long a tensor lives is in `memory`, and how many requests hold tensors at once is in `in_flight`.
"""
