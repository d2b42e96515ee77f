"""The state that an executor's open sequences keep on each instance, which leaves less room for a step."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

RoomCheck: TypeAlias = Callable[[Sequence[Any], int, Mapping[str, int]], None]
"""Takes a step's inputs, its variant, and the bytes that others hold by instance. It raises if the step won't fit."""


class HeldState:
    def __init__(self, check_room: RoomCheck) -> None:
        self._check_room = check_room
        # A sequence that is dropped without being closed frees its state too.
        self._bytes: WeakKeyDictionary[object, Mapping[str, int]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def record(self, sequence: object, by_instance: Mapping[str, int]) -> None:
        with self._lock:
            self._bytes[sequence] = by_instance

    def check_step(self, sequence: object, inputs: Sequence[Any], variant: int) -> None:
        others = Counter[str]()
        with self._lock:
            for each, by_instance in self._bytes.items():
                if each is not sequence:
                    others.update(by_instance)
        if others:
            self._check_room(inputs, variant, others)
