"""Runs a bundle with a fixed cache as if it were the original decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

from partita.execution.engine import Engine, PendingRequest
from partita.feeds.cache_rows import CacheRows
from partita.feeds.cache_steps import CacheSteps, Chunk
from partita.feeds.checker import input_specs
from partita.feeds.original_form import original_form
from partita.modelgraph.fixed_cache import FixedCache
from partita.planning.plan import Plan
from partita.runtime.device_values import on_host
from partita.runtime.values import for_python


def cache_steps(plan: Plan, cache: FixedCache) -> CacheSteps:
    widths, mask = [each.dims[cache.dimension] for each in plan.variants], input_specs(plan)[cache.mask]
    return CacheSteps(cache, widths, int((mask.shape or [1])[0] or 1), mask.dtype or "int64")


@dataclass(frozen=True)
class _Finished:
    outputs: Sequence[Any]

    def done(self) -> bool:
        return True

    def result(self) -> Sequence[Any]:
        return self.outputs

    def cancel(self) -> None:
        """It has already ended."""


class CacheEngine:
    """An `Engine` around another, for the plan's `original_form`. It picks the variants, and keeps the cache itself."""

    def __init__(self, engine: Engine, plan: Plan, cache: FixedCache) -> None:
        self._engine, self._plan = engine, plan
        self._inputs = original_form(plan).inputs
        self._steps = cache_steps(plan, cache)
        self.declined = engine.declined

    def run(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        made = self._in_chunks(inputs, in_flight, cancel, keeps_state=False)
        return [each.to_array() if isinstance(each, CacheRows) else each for each in made]

    def submit(self, inputs: Sequence[Any], variant: int, in_flight: int) -> PendingRequest:
        """Runs the request at once, since each chunk needs the rows of the one before."""
        return _Finished(self.run(inputs, variant, in_flight, None))

    def step(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        return self._in_chunks(inputs, in_flight, cancel, keeps_state=True)

    def copied(self, state: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: each.to_array() for name, each in state.items() if isinstance(each, CacheRows)}
        others = self._engine.copied({name: each for name, each in state.items() if name not in own})
        return {name: own[name] if name in own else others[name] for name in state}

    def release(self, state: Mapping[str, Any]) -> None:
        self._engine.release(state)

    def close(self) -> None:
        self._engine.close()

    def _in_chunks(self, inputs: Sequence[Any], in_flight: int, cancel: Event | None, keeps_state: bool) -> list[Any]:
        plan = self._plan
        other_state: list[Any] = []

        def run(chunk: Chunk) -> dict[str, Any]:
            # No other state changes, so only the last chunk needs to leave it on its device.
            call = self._engine.step if keeps_state and chunk.is_last else self._engine.run
            made = call([chunk.feed[name] for name in plan.inputs], chunk.variant, in_flight, cancel)
            other_state[:] = made[len(plan.outputs) :]
            return {name: for_python(on_host(value)) for name, value in zip(plan.outputs, made, strict=False)}

        outputs = self._steps.step(dict(zip(self._inputs, inputs, strict=True)), run)
        return [*(outputs[name] for name in plan.outputs), *other_state]
