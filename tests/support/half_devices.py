"""A device whose provider narrows, and has faults of its own. It needs no hardware."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from partita.runtime import providers
from partita.runtime.sessions import ort

HALF = {"provider": "half", "threads": 1}


@contextmanager
def half_provider():
    """Makes the provider `half` known to this process and to its children."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("half_provider"))
        # Loading the provider replaces these.
        patch.setattr(ort, "InferenceSession", ort.InferenceSession)
        patch.setattr(ort, "get_ep_devices", ort.get_ep_devices)
        patch.setattr(ort.SessionOptions, "add_provider_for_devices", ort.SessionOptions.add_provider_for_devices)
        try:
            yield
        finally:
            sys.modules.pop("onnxruntime_ep_half", None)
            providers._found.cache_clear()
