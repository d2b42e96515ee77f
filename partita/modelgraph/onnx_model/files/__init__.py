"""ONNX files on disk. Large weights are never loaded: they are found, and later copied as a stream."""
