"""A plan with a fixed cache, as its callers see it."""

from partita.feeds.checker import input_specs
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.graph import Dimension
from partita.planning.plan import Plan, PlannedTensor
from partita.runtime.values import Shape

_PAST = "past_sequence_length"
_TOTAL = "total_sequence_length"


def original_form(plan: Plan) -> Plan:
    """The plan with the original model's inputs, outputs and state: a cache that grows, and any number of tokens.

    It is for checking and describing feeds. A plan without a fixed cache is its own original form.
    """
    if not (cache := plan.cache):
        return plan
    added = {cache.positions, cache.mask if cache.adds_mask else None}
    open_axes = _open_axes(cache)
    growing = {each.input: {"output": each.output, "growing_axes": [each.axis]} for each in cache.tensors}

    def opened(tensor: PlannedTensor) -> PlannedTensor:
        if tensor.role == "internal" or tensor.name not in open_axes or tensor.shape is None:
            return tensor
        axis, label = open_axes[tensor.name]
        return tensor.model_copy(update={"shape": [*tensor.shape[:axis], label, *tensor.shape[axis + 1 :]]})

    original = {
        "inputs": [name for name in plan.inputs if name not in added],
        "tensors": [opened(each) for each in plan.tensors if each.name not in added],
        "state": [each.model_copy(update=growing.get(each.input)) for each in plan.state],
        "cache": None,
        "variants": [],
    }
    return plan.model_copy(update=original)


def filling_shapes(plan: Plan, cache: FixedCache) -> dict[str, Shape | None]:
    """The shapes of the original's inputs for a step that fills both the plan's variant and the cache."""
    new = min(plan.variant.dims[cache.dimension], cache.length)
    sizes: dict[Dimension, int] = {cache.dimension: new, _PAST: cache.length - new, _TOTAL: cache.length}
    specs = input_specs(original_form(plan))
    return {name: spec.shape and [sizes.get(size, size) for size in spec.shape] for name, spec in specs.items()}


def _open_axes(cache: FixedCache) -> dict[str, tuple[int, str]]:
    """By tensor: the axis that the cache fixed, and a name for its size."""
    return {
        **{name: (axis, cache.dimension) for name, axis in cache.token_axes.items()},
        **{each.input: (each.axis, _PAST) for each in cache.tensors},
        **{each.output: (each.axis, _TOTAL) for each in cache.tensors},
        cache.mask: (1, _TOTAL),
    }
