"""Partita's public names, which `__init__.pyi` lists. Nothing else in the distribution is public."""

import os

import lazy_loader

# onnxruntime's Linux builds send telemetry, and read this once, on import. The user's own setting wins.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Loaded on first use, so that `--help` and plug-ins don't pay for onnxruntime.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
