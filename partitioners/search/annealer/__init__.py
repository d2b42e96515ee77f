"""Simulated annealing over clusters of nodes. Its inner loops are compiled with numba."""
