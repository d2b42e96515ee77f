"""What explaining and advising give: the JSON of the command and the server, and the report's data."""

from typing import Literal

from partita.basics.records import Record
from partita.devices.conditions import RefusalKind
from partita.devices.findings import FindingCause
from partita.devices.rules import OpRule
from partita.planning.objective import Objective
from partita.planning.plan import Accuracy

Cause = Literal[
    "unsupported",
    "accuracy",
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
Kind = Literal["support", "limit", "constraint", "static-shapes", "strategy", "rewrite", "state", "hardware", "part"]


class Reason(Record):
    """Why a device didn't get a node."""

    device: str
    cause: Cause
    rule: RefusalKind | None = None
    """For "unsupported": the kind of condition that the node fails."""
    fault: FindingCause | None = None
    """For "accuracy": what would go wrong."""
    tensor: str | None = None
    """For "accuracy": the tensor in which it would go wrong."""
    message: str
    """A clause to follow the device's name."""
    cost_ms: float | None = None
    """For "cost" and "choice": how much the objective would rise with the node moved there."""
    estimated: bool = False
    """Whether `cost_ms` only adds up the times that the move changes, without simulating a whole plan."""


class NodeReasons(Record):
    """Where a node is, and why it is not on each of the other devices."""

    name: str
    """The node's name in the user's model. The nodes of a quantized unit or of a rewrite each have an entry."""
    op: str
    """The node's operator. It is empty for a removed node, whose operator the bundle doesn't keep."""
    planned_as: str | None = None
    """The quantized unit or rewritten node that stands for this node. If there are several, each gets an entry."""
    instance: str | None = None
    subgraph: int | None = None
    ms: float = 0.0
    """The predicted time on its instance of the node, or of what it is planned as."""
    removed: str | None = None
    """Why the node runs nowhere: constant, folded, unused, inlined, or outside the part."""
    reasons: list[Reason] = []
    """A reason for each other device, in priority order."""


class ReasonGroup(Record):
    """The nodes that a device didn't get for one reason."""

    device: str
    cause: Cause
    rule: RefusalKind | None = None
    fault: FindingCause | None = None
    message: str
    ops: dict[str, int]
    """How many nodes of each operator, commonest first. A quantized unit counts once."""
    nodes: list[str]
    ms: float
    """The nodes' total predicted time on the instances that they are on."""
    passed_over: bool
    """Whether the nodes went to a device of lower priority. These are the groups that people ask about."""


class Explanation(Record):
    plan_id: str
    partitioner: str
    objective: Objective
    groups: list[ReasonGroup]
    """The groups of reasons: first those that are `passed_over`, and then by time, longest first."""
    nodes: list[NodeReasons]
    accuracy: Accuracy | None = None
    """The plan's."""
    accuracy_notes: list[str] = []
    """The same in sentences."""
    notes: list[str] = []


class DeviceChange(Record):
    """An edit to one device in the devices file."""

    device: str
    add_ops: list[str] = []
    remove_except_ops: list[str] = []
    remove_require: list[OpRule] = []
    remove_fields: list[str] = []
    set_fields: dict[str, int | float | dict[str, float]] = {}
    """New values for the device's fields, by name. `link` is given whole."""


class Suggestion(Record):
    """One change to the devices or the options, with what it would gain."""

    kind: Kind
    title: str
    how: str
    """What to edit or which flags to give, in a sentence."""
    change: DeviceChange | None = None
    flags: list[str] = []
    """The flags to add to `partita partition`, each quoted for a shell."""
    add_options: dict[str, list[str]] = {}
    """Entries to add to the request's fields that are lists, such as `dim`, by field."""
    set_options: dict[str, bool | int | str | list[str | dict[str, str]]] = {}
    """New values for the request's fields. With `change` and `add_options`, this is the whole suggestion."""
    basis: Literal["replanned", "screened", "estimate"]
    """How sure the figures are.

    "replanned": following the suggestion gives exactly these. "screened": they are those of a valid plan, but no full
    search was run to improve on it. "estimate": the bundle lacks what it takes to be sure.
    """
    is_floor: bool = False
    """Whether the gain is the least to expect: a plan with it exists, and the full search may find a far better one."""
    accuracy_unchecked: bool = False
    """Whether its plan narrows other nodes than the one that was checked. Following it may then gain less."""
    after_ms: float
    gain_ms: float
    saves_time: bool = True
    """Whether the gain is at least 1%. If not, the suggestion is listed for the subgraphs that it saves."""
    subgraphs: int
    subgraphs_saved: int
    fallback_nodes: int = 0
    """How many nodes are still on the fallback after the change."""


class Advice(Record):
    plan_id: str
    objective: Objective
    ms: float
    """The plan's latency, or its period if the objective is throughput."""
    subgraphs: int
    fallback_alone_ms: float | None = None
    """The same time with every node on the fallback. It is null where that is no valid plan."""
    fallback_nodes: int = 0
    assumed_times: bool = False
    """Whether the times rest on assumed speeds. They then only rank the suggestions, and the text leaves them out."""
    warnings: list[str] = []
    suggestions: list[Suggestion] = []
    """The suggestions, whose gains don't add up. Those that save time come first, by surest basis and then by gain."""
    notes: list[str] = []
