"""A worker's sequences, as Triton's sequence extension names them. Only workers import this."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, PartitaError, quoted
from partita.execution.executor import Executor
from partita.execution.sequence import StateSequence
from partita.service.inference.messages import Answer, InferenceCall, SequenceParameters


@dataclass(frozen=True, slots=True)
class _Open:
    sequence: StateSequence
    state_bytes: int
    last_used: float


_open: dict[tuple[Path, int | str], _Open] = {}


def bundles_in_use(call: InferenceCall) -> set[Path]:
    """Ends the idle sequences. Time that the call spent in the queue is not held against its own."""
    for key in [key for key, each in _open.items() if call.received - each.last_used > call.sequence_limits.idle_s]:
        _open.pop(key).sequence.close()
    return {bundle for bundle, _ in _open}


def step(
    call: InferenceCall,
    executor: Executor,
    parameters: SequenceParameters,
    feed: Mapping[str, Any],
    reply: Callable[[dict[str, Any]], Answer],
) -> Answer:
    """A request that fails changes nothing, not even if it was to start its sequence again."""
    key, limits = (call.bundle, parameters.sequence_id), call.sequence_limits
    before = _open.get(key)
    if not before and not parameters.sequence_start:
        message = (
            f"The sequence {quoted(str(key[1]))} has no state here. Either it was not started or has ended, or its "
            f"state is lost: it was idle for over {limits.idle_s:g} s, or its worker died. "
            "Start it again, with sequence_start."
        )
        raise InputError("sequence-lost", message)
    if not before and not parameters.sequence_end and len(_open) >= limits.count:
        message = f"{limits.count:,} sequences are open, which is the server's --max-sequences. End one, or try later."
        raise PartitaError("sequences-full", message)
    sequence = before.sequence if before and not parameters.sequence_start else executor.sequence()

    def accept(outputs: dict[str, Any], state_bytes: int) -> tuple[Answer, int]:
        others = sum(each.state_bytes for each in _open.values() if each is not before)
        if not parameters.sequence_end and others + state_bytes > limits.state_bytes:
            message = (
                f"This step would take the open sequences' state over {limits.state_bytes:,} bytes, which is the "
                "server's --max-state-memory, so it was undone. End this sequence or another."
            )
            raise (
                InputError("too-large", message)
                if state_bytes > limits.state_bytes
                else PartitaError("sequences-full", message)
            )
        return reply(outputs), state_bytes

    answer, state_bytes = sequence.run_into(feed, accept)
    if before and before.sequence is not sequence:
        before.sequence.close()
    _open[key] = _Open(sequence, state_bytes, time.monotonic())
    if parameters.sequence_end:
        _open.pop(key).sequence.close()
    return answer
