"""Writes nodes for the opset and IR version that a device demands."""
