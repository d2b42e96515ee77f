"""The passes that change an ONNX model. `pipeline.py` lists them in the order in which they run."""
