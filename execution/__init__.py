"""Bundles on disk, and running them on onnxruntime."""
