"""Keeps onnxruntime's Linux builds from sending telemetry."""

import os


def disable_telemetry() -> None:
    """Call before importing onnxruntime, which reads the variable once. The user's own setting wins."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
