"""Steps that hand their state on, wherever the engine keeps it."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, TypeVar

from partita.basics.errors import InputError, RunError, did_you_mean, listed, quoted
from partita.execution.engine import Engine
from partita.execution.held_state import HeldState
from partita.execution.piece_bindings import state_indexes
from partita.feeds.cache_rows import CacheRows
from partita.feeds.checker import check_up_to, input_specs
from partita.feeds.starting_state import starting_state
from partita.feeds.variant_picker import VariantPicker
from partita.modelgraph.open_sizes import open_axes
from partita.planning.plan import Plan
from partita.runtime.device_values import on_host, shape_of
from partita.runtime.value_text import shape_text
from partita.runtime.values import for_python, numpy_dtype

_Accepted = TypeVar("_Accepted")


class StateSequence:
    """One conversation or stream. Its steps take turns; those of different sequences overlap.

    A step writes new values or rows and never changes the old ones, so one that fails leaves the state as it was.
    """

    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        in_flight: int,
        check_process: Callable[[], None],
        state: Mapping[str, Any],
        held: HeldState | None,
    ) -> None:
        """Use `Executor.sequence`. `held` is None where no instance has a memory limit."""
        self._held = held
        self._plan, self._engine, self._in_flight, self._check_process = plan, engine, in_flight, check_process
        self._specs = input_specs(plan)
        self._indexes = dict(zip((each.input for each in plan.state), state_indexes(plan), strict=True))
        self._feeds = VariantPicker(plan, optional=self._indexes)
        renewed = {each.output for each in plan.state}
        self._outputs = {name: position for position, name in enumerate(plan.outputs) if name not in renewed}
        self._lock = threading.Lock()
        self._is_started = self._is_closed = False
        self._state = self._given(state)

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the state, by input name, to start a sequence from. Before the first step, it is what was given."""
        with self._lock:
            self._check_open()
            return self._engine.copied(self._state)

    def run(self, feed: Mapping[str, Any], *, cancel: threading.Event | None = None) -> dict[str, Any]:
        """Runs one step. It takes and gives all but the state. The first feed may also hold state to start from."""
        return self.run_into(feed, lambda outputs, state_bytes: outputs, cancel=cancel)

    def run_into(
        self,
        feed: Mapping[str, Any],
        accept: Callable[[dict[str, Any], int], _Accepted],
        *,
        cancel: threading.Event | None = None,
    ) -> _Accepted:
        """Runs one step, and gives `accept` the outputs and the new state's bytes. If it raises, the step is undone."""
        with self._lock:
            self._check_open()
            values, variant = self._feeds.checked(feed)
            inputs = dict(zip(self._plan.inputs, values, strict=True))
            old = self._before(feed, inputs)
            made_up = [] if self._is_started else [name for name in old if name not in self._state and name not in feed]
            with_state = list((inputs | old).values())
            if self._held:
                self._held.check_step(self, with_state, variant)
            try:
                made = self._engine.step(with_state, variant, self._in_flight, cancel)
            except RunError as error:
                raise self._with_guessed_sizes(error, {name: old[name] for name in made_up}) from None
            new = {
                name: old[name] if made[-index - 1] is None else made[-index - 1]
                for name, index in self._indexes.items()
            }
            spent = new
            try:
                self._check_growth(made_up, new, inputs)
                outputs = {name: for_python(on_host(made[position])) for name, position in self._outputs.items()}
                accepted = accept(outputs, self._bytes(new))
                self._state, self._is_started, spent = new, True, old
                self._record_held()
                return accepted
            finally:
                self._engine.release(spent)

    def close(self) -> None:
        """Frees the state."""
        with self._lock:
            state, self._state, self._is_closed = self._state, {}, True
            self._record_held()
            self._engine.release(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_open(self) -> None:
        self._check_process()
        if self._is_closed:
            raise RunError("sequence-closed", "The sequence was closed, and its state freed. Start another.")

    def _given(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(state, Mapping):
            raise _wrong(f"Give the state as a dict from input name to array, not a {type(state).__name__}.")
        for name in state.keys() - self._indexes.keys():
            hint = did_you_mean(str(name), self._indexes) or f" Its state is {listed(list(self._indexes))}."
            raise _wrong(f"The bundle has no state named {quoted(str(name))}.{hint}")
        return {name: self._feeds.checkers[0].copy_of(name, value) for name, value in state.items()}

    def _before(self, feed: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The state that this step reads."""
        fed = {name: value for name, value in feed.items() if name in self._indexes}
        if not self._is_started:
            return starting_state(self._plan, self._state | self._given(fed), inputs)
        if fed:
            raise _wrong(f"The sequence has started, and holds {listed(list(fed))} itself. Leave that out.")
        for name, value in self._state.items() if self._plan.up_to else ():
            check_up_to(self._plan, self._specs[name], shape_of(value))
        return self._state

    def _with_guessed_sizes(self, error: RunError, zeros: Mapping[str, Any]) -> RunError:
        """A first step's error, with the states that were made up for it in a size that the model leaves open."""
        guessed = [name for name in zeros if any(open_axes(name, self._specs[name].shape))]
        if error.code != "piece-failed" or not guessed:
            return error
        message = (
            f"{error.message.rstrip('.')}. The size of the state {listed(guessed)} was guessed from the feed"
            f"{f', that of {quoted(guessed[0])}' * (len(guessed) > 1)} as {shape_text(shape_of(zeros[guessed[0]]))}. "
            "If the model needs another, give a first value when the sequence starts."
        )
        return RunError(error.code, message, "state")

    def _check_growth(self, made_up: Collection[str], new: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """Refuses state that started empty and stayed so, since it would never hold anything."""
        for state in self._plan.state if made_up else ():
            is_empty = state.input in made_up and any(not shape_of(new[state.input])[at] for at in state.growing_axes)
            if is_empty and all(getattr(value, "size", 1) for value in inputs.values()):
                raise _wrong(
                    f"The state {quoted(state.input)} started empty, and a step leaves it so: the model drops as much "
                    "as it appends. Give its first value, in its full size, when the sequence starts."
                )

    def _record_held(self) -> None:
        if self._held:
            by_instance = Counter[str]()
            host = next((each.name for each in self._plan.instances if each.fallback and each.state_bytes), None)
            for each in self._plan.state:
                if (keeper := each.device or host) and each.input in self._state:
                    by_instance[keeper] += self._bytes({each.input: self._state[each.input]})
            self._held.record(self, by_instance)

    def _bytes(self, state: Mapping[str, Any]) -> int:
        return sum(
            value.nbytes
            if isinstance(value, CacheRows)
            else math.prod(shape_of(value)) * numpy_dtype(self._specs[name].dtype or "float32").itemsize
            for name, value in state.items()
        )


def _wrong(message: str) -> InputError:
    return InputError("bad-input", message, "state")
