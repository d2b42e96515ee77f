"""Writes a decoder's bundle as a pipeline for onnxruntime-genai."""
