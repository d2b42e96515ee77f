"""Reads ONNX models into planning graphs, and writes their pieces."""
