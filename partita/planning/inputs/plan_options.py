"""The choices that shape planning."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from partita.basics.field_docs import describe_fields
from partita.planning.inputs.fallback_rules import plain_rules
from partita.planning.objective import Objective

MAX_EFFORT = 1000.0


class PlanOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, json_schema_extra=describe_fields)

    partitioner: str = "greedy-first-support"
    """The strategy's name."""
    objective: Objective = Objective.LATENCY
    """What to make small: the time of one request, or the time between results in a stream."""
    effort: float = Field(1.0, gt=0, le=MAX_EFFORT)
    """Scales a search's work."""
    deadline_s: float | None = Field(None, gt=0)
    """Stops a search after this many seconds. The result then depends on the machine."""
    pin: list[str] = []
    """PATTERN=DEVICE. The pattern is a node's name, a glob over names, or an operator."""
    partition_config: Annotated[str, AfterValidator(plain_rules)] = ""
    """Rules in Paddle Lite's format, one a line, that force nodes to the fallback."""
    min_subgraph_size: int = Field(1, ge=1)
    """The fewest nodes in an accelerator's subgraph, for devices that set none themselves."""
    state: list[str] = []
    """OUTPUT=INPUT: that output is this input of the next call. INPUT alone stays as it is. `auto` finds pairs."""
    partitioner_option: list[str] = []
    """NAME=VALUE, for a plug-in's own options."""
    rewrite: bool = False
    """Rewrites operators that a device lacks into those it has, where the plan gets better."""
    approximate: bool = False
    """Lets `rewrite` use approximations too."""
