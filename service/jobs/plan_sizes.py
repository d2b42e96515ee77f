"""The sizes that a plan was made for, by which the list of plans tells those of one model apart."""

from typing import Any

from partita.basics.records import Record
from partita.planning.plan import Plan


class PlanSizes(Record):
    shapes: list[list[int | str | None]]
    """The distinct shapes of the inputs. With variants, those of the first variant."""
    assume: dict[str, int]
    """The sizes that the request gave for pricing open dimensions."""
    up_to: dict[str, int]
    values: dict[str, Any]
    """The inputs that are fixed to one number or word."""
    variants: dict[str, dict[str, int]]
    """Each variant's sizes, by its name."""


def sizes_of(plan: Plan) -> PlanSizes:
    shapes = (tuple(each.shape) for each in plan.tensors if each.role == "input" and each.shape)
    return PlanSizes(
        shapes=[list(shape) for shape in dict.fromkeys(shapes)],
        assume={name: size for name, size in plan.assumptions.dimensions.items() if name in plan.assumptions.stated},
        up_to=plan.up_to,
        values={name: value for name, value in plan.fixed_values.items() if not isinstance(value, list)},
        variants={variant.name: variant.dims for variant in plan.variants},
    )
