"""Writes nodes with other operators. The rules and their catalog import no onnx, so that advice can read them."""
