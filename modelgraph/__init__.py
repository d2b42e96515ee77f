"""Reads ONNX and JSON graphs into one light planning graph, and writes ONNX pieces."""

from modelgraph.telemetry import disable_telemetry

# Every door passes here first, so this also covers plug-ins and libraries that import onnxruntime themselves.
disable_telemetry()
