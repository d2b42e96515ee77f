"""Stand-ins for providers that need a GPU or a Mac. The CPU runs their sessions, and their settings are recorded."""

from types import SimpleNamespace

import pytest

from partita.runtime import providers
from partita.runtime.sessions import ort

BUILT_IN = ("CUDA", "Tensorrt", "CoreML", "OpenVINO", "Dml", "MIGraphX")


@pytest.fixture
def stand_in(monkeypatch):
    """Has `sessions`, each with a `model` and `options`, and `devices`, to which a test may add a plug-in's."""
    state, chosen = SimpleNamespace(sessions=[], arenas=[], devices=[]), []
    names = [f"{name}ExecutionProvider" for name in (*BUILT_IN, "CPU")]

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            self.name, given, device = (*providers[0], None) if providers else chosen.pop()
            if self.name != "CPUExecutionProvider":
                state.sessions.append(SimpleNamespace(model=model, options=given, device=device, settings=options))
            super().__init__(model, options, providers=["CPUExecutionProvider"], **keywords)

        def get_providers(self):
            return [self.name]

        def get_provider_graph_assignment_info(self):
            return []

    def add_provider_for_devices(_, devices, options):
        chosen.append((devices[0].ep_name, options, devices[0]))

    def register_arena(provider, place, options, arena):
        assert (provider, place.name) == ("CUDAExecutionProvider", "Cuda")
        state.arenas.append(SimpleNamespace(gpu=place.device_id, limit=arena.max_mem, after=len(state.sessions)))

    monkeypatch.setattr(ort, "create_and_register_allocator_v2", register_arena)
    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: names)
    monkeypatch.setattr(ort, "get_ep_devices", lambda: state.devices)
    monkeypatch.setattr(ort.SessionOptions, "add_provider_for_devices", add_provider_for_devices)
    providers._found.cache_clear()
    yield state
    providers._found.cache_clear()
