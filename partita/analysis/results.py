"""What explaining and advising give: the JSON of the command and the server, and the report's data."""

from typing import Literal

from partita.basics.records import Record
from partita.devices.conditions import RefusalKind
from partita.devices.rules import OpRule
from partita.planning.objective import Objective

Cause = Literal[
    "unsupported",
    "rule",
    "pinned",
    "group",
    "state",
    "last-resort",
    "shape-arithmetic",
    "out-of-memory",
    "below-minimum-size",
    "too-many-subgraphs",
    "cost",
    "priority",
    "choice",
]
Kind = Literal["support", "limit", "constraint", "static-shapes", "strategy", "rewrite", "state", "hardware"]


class Reason(Record):
    """Why a device didn't get a node."""

    device: str
    cause: Cause
    rule: RefusalKind | None = None
    """For "unsupported": the kind of condition that the node fails."""
    message: str
    """A clause to follow the device's name."""
    cost_ms: float | None = None
    """For "cost" and "choice": how much the objective would rise with the node moved there."""
    estimated: bool = False
    """True where `cost_ms` only adds up the times that the move changes, and no whole plan was simulated."""


class NodeReasons(Record):
    name: str
    """The user's name for it. The nodes of a quantized unit or of a rewrite each have an entry."""
    op: str
    """Empty for a removed node, whose operator the bundle doesn't keep."""
    planned_as: str | None = None
    """The quantized unit or rewritten node that stands for it. A node that several stand for has an entry for each."""
    instance: str | None = None
    subgraph: int | None = None
    ms: float = 0.0
    """The predicted time, where it is, of what it is planned as."""
    removed: str | None = None
    """Why it runs nowhere: constant, folded, unused or inlined."""
    reasons: list[Reason] = []
    """One for each other device, in priority order."""


class ReasonGroup(Record):
    """The nodes that a device didn't get for one reason."""

    device: str
    cause: Cause
    rule: RefusalKind | None = None
    message: str
    ops: dict[str, int]
    """How many nodes of each operator, commonest first. A quantized unit counts once."""
    nodes: list[str]
    ms: float
    """Their predicted time where they are."""
    passed_over: bool
    """Whether they went to a device of lower priority. These are the groups that people ask about."""


class Explanation(Record):
    plan_id: str
    partitioner: str
    objective: Objective
    groups: list[ReasonGroup]
    """Those passed over come first, and then those that take the most time."""
    nodes: list[NodeReasons]
    notes: list[str] = []


class DeviceChange(Record):
    """An edit to one device in the devices file."""

    device: str
    add_ops: list[str] = []
    remove_except_ops: list[str] = []
    remove_require: list[OpRule] = []
    remove_fields: list[str] = []
    set_fields: dict[str, int | float | dict[str, float]] = {}
    """Each replaces the device's field of that name. `link` is given whole."""


class Suggestion(Record):
    kind: Kind
    title: str
    how: str
    """What to edit or which flags to give, in a sentence."""
    change: DeviceChange | None = None
    flags: list[str] = []
    """To add to `partita partition`, each quoted for a shell."""
    add_options: dict[str, list[str]] = {}
    """By a request's field, such as `dim`: the entries to add to that list."""
    set_options: dict[str, bool | int | str | list[str | dict[str, str]]] = {}
    """By a request's field: its new value. With `change` and `add_options`, this is all that following it takes."""
    basis: Literal["replanned", "screened", "estimate"]
    """replanned: following it gives these very figures. screened: they are those of a valid plan, which a full search
    was not run to improve on. estimate: the bundle lacks what it takes to be sure."""
    is_floor: bool = False
    """Whether the gain is the least to expect: a plan with it exists, and the full search may find a far better one."""
    after_ms: float
    gain_ms: float
    saves_time: bool = True
    """False where the gain is under 1%, which is not worth showing. It is then listed for the subgraphs it saves."""
    subgraphs: int
    subgraphs_saved: int
    fallback_nodes: int = 0
    """How many nodes it leaves on the fallback."""


class Advice(Record):
    plan_id: str
    objective: Objective
    ms: float
    """The plan's latency, or its period if the objective is throughput."""
    subgraphs: int
    fallback_alone_ms: float | None = None
    """Null where the fallback alone is no valid plan."""
    fallback_nodes: int = 0
    assumed_times: bool = False
    """Whether the times rest on assumed speeds. They then only rank the suggestions, and the text leaves them out."""
    warnings: list[str] = []
    suggestions: list[Suggestion] = []
    """Those that save time come first: by basis, the surest first, and then by gain. Each stands alone."""
    notes: list[str] = []
