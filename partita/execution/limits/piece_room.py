"""The check of a piece's real inputs and outputs, for sizes that the data decides and so no request shows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from partita.basics.errors import InputError, quoted
from partita.planning.plan import Plan, PlannedInstance
from partita.runtime.value_text import shape_text


def instances_to_check(plan: Plan) -> dict[str, PlannedInstance]:
    """One variant's instances that have a memory limit, if a tensor at a cut has a size without a formula."""
    passed = [each for each in plan.tensors if each.role != "input" and each.kind == "tensor"]
    if all(each.shape is not None and None not in each.shape for each in passed):
        return {}
    return {each.name: each for each in plan.instances if each.max_memory_bytes is not None}


def check_room(instance: PlannedInstance, tensors: Mapping[str, Any]) -> None:
    """Refuses a request if the instance can't hold these tensors beside its weights."""
    arrays = {name: each for name, each in tensors.items() if isinstance(each, np.ndarray) and each.dtype != object}
    needed, limit = instance.weight_bytes + sum(each.nbytes for each in arrays.values()), instance.max_memory_bytes
    if arrays and limit is not None and needed > limit:
        name = max(arrays, key=lambda name: arrays[name].nbytes)
        message = (
            f"The inputs give {quoted(name)} the shape {shape_text(arrays[name].shape)}, so the request needs at least "
            f"{needed:,} bytes on {quoted(instance.name)}, whose max_memory_bytes is {limit:,}. Give inputs that make "
            "it smaller, or partition again with a higher limit."
        )
        raise InputError("bad-input", message, "inputs")
