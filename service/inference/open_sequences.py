"""A worker's sequences, as Triton's sequence extension names them. Only workers import this.

One sequence's steps run in the order that they came. Those of different sequences overlap.
"""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, PartitaError, quoted
from partita.execution.executor import Executor
from partita.execution.sequence import StateSequence
from partita.service.inference.messages import InferenceReply, InferenceTask, SequenceLimits, SequenceParameters

_Key = tuple[Path, int | str]


@dataclass(frozen=True, slots=True)
class _OpenSequence:
    sequence: StateSequence
    state_bytes: int
    last_used: float


_lock = threading.Lock()
_open: dict[_Key, _OpenSequence] = {}
# For each sequence that has steps queued or running: the event that the last of them sets when it ends.
_last_step: dict[_Key, threading.Event] = {}


def bundles_in_use() -> set[Path]:
    with _lock:
        return {bundle for bundle, _ in _open}


def end_idle_sequences(since: float) -> set[Path]:
    """Ends the sequences that have had no step since this time of `time.monotonic`, and returns their bundles."""
    with _lock:
        idle = [key for key, each in _open.items() if each.last_used < since and key not in _last_step]
        for key in idle:
            _open.pop(key).sequence.close()
    return {bundle for bundle, _ in idle}


def end_sequences(bundle: Path) -> None:
    with _lock:
        ended = [_open.pop(key) for key in list(_open) if key[0] == bundle]
    for each in ended:
        each.sequence.close()


def queued_step(
    task: InferenceTask,
    executor: Executor,
    parameters: SequenceParameters,
    feed: Mapping[str, Any],
    reply: Callable[[dict[str, Any]], InferenceReply],
) -> Callable[[threading.Event], InferenceReply]:
    """Queues a step behind the earlier steps of its sequence, and returns the function that runs it.

    That function must be called, since later steps wait for it.
    """
    key, ended = (task.bundle, parameters.sequence_id), threading.Event()
    with _lock:
        previous, _last_step[key] = _last_step.get(key), ended

    def in_turn(cancel: threading.Event) -> InferenceReply:
        try:
            if previous:
                previous.wait()
            return _step(key, task.sequence_limits, executor, parameters, feed, reply, cancel)
        finally:
            with _lock:
                if _last_step[key] is ended:
                    del _last_step[key]
            ended.set()

    return in_turn


def _step(
    key: _Key,
    limits: SequenceLimits,
    executor: Executor,
    parameters: SequenceParameters,
    feed: Mapping[str, Any],
    reply: Callable[[dict[str, Any]], InferenceReply],
    cancel: threading.Event,
) -> InferenceReply:
    """Runs one step. If it fails or is cancelled, the sequence stays as it was, even if the step was to restart it."""
    before = _open.get(key)
    if not before and not parameters.sequence_start:
        message = (
            f"The sequence {quoted(str(key[1]))} has no state here. Either it was not started or has ended, or its "
            f"state is lost: it was idle for over {limits.idle_s:g} s, or its worker died. "
            "Start it again, with sequence_start."
        )
        raise InputError("sequence-lost", message)
    if not parameters.sequence_end:
        with _lock:
            _check_room(key, 0, limits)
    sequence = before.sequence if before and not parameters.sequence_start else executor.sequence()

    def accept(outputs: dict[str, Any], state_bytes: int) -> InferenceReply:
        encoded = reply(outputs)
        if cancel.is_set():
            raise PartitaError("cancelled", "The step's client left, so it was undone.")
        with _lock:
            if parameters.sequence_end:
                _open.pop(key, None)
            else:
                # Check again, since other sequences may have grown meanwhile.
                _check_room(key, state_bytes, limits)
                _open[key] = _OpenSequence(sequence, state_bytes, time.monotonic())
        return encoded

    encoded = sequence.run_into(feed, accept, cancel=cancel)
    if before and before.sequence is not sequence:
        before.sequence.close()
    if parameters.sequence_end:
        sequence.close()
    return encoded


def _check_room(key: _Key, state_bytes: int, limits: SequenceLimits) -> None:
    others = [each.state_bytes for other, each in _open.items() if other != key]
    if len(others) >= limits.count:
        message = f"{limits.count:,} sequences are open, which is the server's --max-sequences. End one, or try later."
        raise PartitaError("sequences-full", message)
    if sum(others) + state_bytes > limits.state_bytes:
        message = (
            f"This step would take the open sequences' state over {limits.state_bytes:,} bytes, which is the "
            "server's --max-state-memory, so it was undone. End this sequence or another."
        )
        if state_bytes > limits.state_bytes:
            raise InputError("too-large", message)
        raise PartitaError("sequences-full", message)
