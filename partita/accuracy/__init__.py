"""Finds the nodes that a device which narrows numbers would get wrong, so that planning keeps them off it."""
