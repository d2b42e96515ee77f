"""The built-in strategies, one a module, the search that they use, and the registry that finds plug-ins."""
