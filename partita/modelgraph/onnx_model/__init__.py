"""Reads ONNX models into planning graphs, and writes their pieces.

A file is parsed (`files/`) into an `ir.Model`, and the passes (`passes/`) change that. Shapes (`shapes/`), quantized
units and the planning graph are computed from the result, which `loaded_model.py` holds. `onnx_writer.py` writes the
pieces, each in its device's opset (`opsets/`).
"""
