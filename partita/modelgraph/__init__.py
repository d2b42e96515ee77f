"""Reads ONNX and JSON graphs into one light planning graph, and writes ONNX pieces."""
