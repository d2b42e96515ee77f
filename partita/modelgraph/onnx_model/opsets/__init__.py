"""Writes nodes for the opset and IR version that a device demands.

Nodes are converted one by one, so that a node which has no form in that opset is kept off the device, and the rest of
the model is not. A node goes through each version of its operator between the two opsets (`versions.py`), by one of our
adapters (`adapters.py`) or else by ONNX's version converter. The result is checked against the target's schema, and run
beside the original on onnxruntime (`conversion_check.py`).
"""
