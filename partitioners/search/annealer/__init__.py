"""The search of `cost-based` for graphs of any size: multilevel simulated annealing over clusters of nodes.

The graph is coarsened into levels (`levels.py`), each a `ClusterGraph` of arrays. A dynamic program cuts each level
into a pipeline (`pipelines.py`), which gives the first candidates. Many short annealing runs (`runs.py`, whose inner
loop is `loop.py`) then improve those. `population.py` chooses the runs, and `rounds.py` decides when to stop.
"""
