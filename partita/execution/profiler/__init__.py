"""Measures what nodes, launches and cuts cost on onnxruntime, and makes cost tables of it."""
