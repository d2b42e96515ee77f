"""Tensors that stay in a device's own memory between sessions, by IO binding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from partita.runtime.providers import provider_lock
from partita.runtime.runtime_settings import device_memory
from partita.runtime.sessions import ort
from partita.runtime.values import SessionRunner, is_plain_tensor


class DeviceValue:
    """A tensor on a device. Any session on that device takes it, for as long as someone holds it."""

    def __init__(self, session: Any, tensor: Any) -> None:
        self.shape = tuple(tensor.shape())
        self.size = math.prod(self.shape)
        self._session = session
        self._lock = provider_lock(session.get_providers()[0])
        # A run's outputs share one owner, so none would be freed until all are. A binding of its own frees it alone.
        self._owner = session.io_binding()
        self._owner.bind_ortvalue_output(session.get_outputs()[0].name, tensor)

    def bind_to(self, binding: Any, name: str) -> None:
        binding.bind_ortvalue_input(name, self._owner.get_outputs()[0])

    def to_host(self) -> Any:
        with self._lock:
            return self._owner.copy_outputs_to_cpu()[0]

    def __del__(self) -> None:
        # WebGPU ends the process if a buffer outlives its session, and the garbage collector frees in any order.
        with self._lock:
            self._owner.clear_binding_outputs()


class IoBindingRunner:
    """Runs a session, and gives the outputs in `fetched` on the host, and then the inputs and outputs in `kept`.

    What is kept is a `DeviceValue` if the session has it on the device. A shape, for one, is computed on the host.
    """

    def __init__(self, session: Any, fetched: Sequence[str], kept: Sequence[str]) -> None:
        self._session, self._fetched, self._kept = session, fetched, kept
        provider = session.get_providers()[0]
        self._lock, self._memory = provider_lock(provider), device_memory(provider)
        inputs, outputs = session.get_inputs(), session.get_outputs()
        given = {each.name for each in inputs}
        self._outputs = list(dict.fromkeys([*fetched, *(name for name in kept if name not in given)]))
        # IO binding takes no strings, sequences or types that NumPy lacks.
        is_bindable = self._outputs and all(is_plain_tensor(each.type) for each in (*inputs, *outputs))
        self._unbound = None if is_bindable else SessionRunner(session, self._outputs)
        places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        self._device_ids = {
            each.name: place.device_id
            for each, place in zip((*inputs, *outputs), places, strict=True)
            if each.name in kept and place.name != "Cpu" and place.mem_type == ort.OrtMemType.DEFAULT
        }

    def __call__(self, feed: dict[str, Any], options: Any) -> list[Any]:
        if self._unbound:
            made = self._unbound({name: on_host(value) for name, value in feed.items()}, options)
            values = feed | dict(zip(self._outputs, made, strict=True))
            return [values[name] for name in (*self._fetched, *self._kept)]
        with self._lock:
            binding = self._session.io_binding()
            try:
                values = self._bind_inputs(binding, feed)
                for name in self._outputs:
                    place = (self._memory, self._device_ids[name]) if name in self._device_ids else ("cpu", 0)
                    binding.bind_output(name, *place)
                self._session.run_with_iobinding(binding, options)
                values |= self._made(binding)
            finally:
                # An error's traceback would hold them.
                binding.clear_binding_inputs()
                binding.clear_binding_outputs()
        return [*(on_host(values[name]) for name in self._fetched), *(values[name] for name in self._kept)]

    def _bind_inputs(self, binding: Any, feed: dict[str, Any]) -> dict[str, Any]:
        bound = {}
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                value = np.require(value, requirements="C")
                if name in self._device_ids and value.size:
                    value = self._uploaded(value, self._device_ids[name])
            if isinstance(value, DeviceValue):
                value.bind_to(binding, name)
            else:
                binding.bind_cpu_input(name, value)
            bound[name] = value
        return bound

    def _uploaded(self, array: Any, device_id: int) -> DeviceValue:
        return DeviceValue(self._session, ort.OrtValue.ortvalue_from_numpy(array, self._memory, device_id))

    def _made(self, binding: Any) -> dict[str, Any]:
        # A host array would be a view, which ends with the binding.
        return {
            name: DeviceValue(self._session, tensor) if name in self._device_ids else tensor.numpy().copy()
            for name, tensor in zip(self._outputs, binding.get_outputs(), strict=True)
        }


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array, an `OrtValue` or a `DeviceValue`. Nothing is copied."""
    return tuple(value.shape() if isinstance(value, ort.OrtValue) else value.shape)


def on_host(value: Any) -> Any:
    return value.to_host() if isinstance(value, DeviceValue) else value
