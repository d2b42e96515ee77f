"""The state that a sequence starts with."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from partita.basics.errors import InputError, quoted
from partita.feeds.checker import FeedChecker, input_specs
from partita.modelgraph.graph import Dimension
from partita.modelgraph.open_sizes import open_axes
from partita.modelgraph.size_formulas import exact_size
from partita.planning.plan import Plan, PlannedState
from partita.runtime.device_values import shape_of
from partita.runtime.value_text import shape_text
from partita.runtime.values import numpy_dtype


def with_state(plan: Plan, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The given inputs with the state that they leave out, which starts as it does in a sequence."""
    if not plan.state:
        return inputs
    state = [each.input for each in plan.state]
    feed = dict(zip(plan.inputs, FeedChecker(plan, optional=state).checked(inputs), strict=True))
    return {**inputs, **starting_state(plan, {name: feed[name] for name in state if name in inputs}, feed)}


def starting_state(plan: Plan, given: Mapping[str, Any], feed: Mapping[str, Any]) -> dict[str, Any]:
    """The state in `given`, and zeros for the rest. An axis that grows starts empty, and the feed sizes the others."""
    specs = input_specs(plan)
    read = {name: value for name, value in feed.items() if specs[name].readers and hasattr(value, "shape")}
    known = {**read, **given}
    axes = [
        pair for name, value in known.items() for pair in zip(specs[name].shape or (), shape_of(value), strict=False)
    ]
    opened = [(label, size) for label, size in axes if not isinstance(label, int)]
    named = {label: size for label, size in reversed(opened) if label}
    # A feed has its batch first, unless the names say otherwise.
    batches = [size for label, size in opened if "batch" in str(label).lower()] or [
        size for label, size in opened if not re.search("seq|len|time", str(label).lower())
    ]

    def by_name(size: Dimension) -> int | None:
        if not isinstance(size, str):
            return size
        found = named.get(size, exact_size(size, named))
        return None if found is None or found < 0 else found

    def zeros(state: PlannedState) -> Any:
        spec = specs[state.input]
        if state.output is None and spec.readers:
            raise _wrong(f"The state {quoted(spec.name)} stays as it is given. Give it when the sequence starts.")
        sizes = [0 if axis in state.growing_axes else by_name(size) for axis, size in enumerate(spec.shape or ())]
        others = [axis for axis, _ in open_axes(spec.name, spec.shape) if axis not in state.growing_axes]
        # A state's only open axis is its batch, whatever it is called, unless the graph says otherwise.
        if len(others) == 1 and batches and not state.unsized_axes:
            sizes = [batches[0] if size is None else size for size in sizes]
        if not spec.readers:
            sizes = [size or 0 for size in sizes]
        if spec.shape is None or spec.dtype is None or None in sizes:
            shape = "an unknown rank" if spec.shape is None else f"the shape {shape_text(spec.shape)}"
            raise _wrong(
                f"The state {quoted(spec.name)} has {shape}, and the feed doesn't tell its size. "
                "Give its first value when the sequence starts."
            )
        shape_given = [size or 0 for size in sizes]
        return (
            np.full(shape_given, "", object)
            if spec.dtype == "string"
            else np.zeros(shape_given, numpy_dtype(spec.dtype))
        )

    return {each.input: given[each.input] if each.input in given else zeros(each) for each in plan.state}


def _wrong(message: str) -> InputError:
    return InputError("bad-input", message, "state")
