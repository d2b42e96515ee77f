"""Checks that one session keeps the plan's placement. `annotations.py` lists the ways in which it may not."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from partita.basics.errors import printable, quoted
from partita.exporting.annotations import ANNOTATION_RULES
from partita.exporting.app_session import open_as_app
from partita.exporting.providers import CPU
from partita.exporting.session_file import SessionFile
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.runtime.assignments import AssignedNode, name_in_model, nodes_by_provider


class _Placed(NamedTuple):
    provider: str
    node: str | None
    """The exported node that it is, or was made from. None if its name doesn't tell."""
    op: str


@dataclass(frozen=True)
class PlannedModel:
    """An exported file, with where its nodes must run."""

    path: Path
    providers: Mapping[str, str]
    """By node."""
    cuts: set[str]
    declined: frozenset[str] = frozenset()
    """The nodes that may run on the CPU instead, as they do in the bundle."""
    added: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By provider and operator: the nodes that onnxruntime adds to the bundle's own pieces."""


def misplaced(model: PlannedModel, settings: SessionFile, custom_ops: Sequence[Path]) -> list[str]:
    """A sentence for each way in which a session's assignment is not the plan's.

    A node that kept its name is looked up. A fusion across a cut may leave no trace but that a node is gone, as nodes
    also are after a fusion within a piece. So the model is loaded again with the tensors at its cuts as outputs, which
    no optimizer may remove, and both must have the same nodes. Nodes with new names must be those of the pieces.
    """
    placed = _placed(model, open_as_app(model.path, settings, custom_ops))
    faults = [
        f"{_title(each)} runs on {each.provider}, and not on {model.providers[each.node]}."
        for each in placed
        if each.node and each.provider != model.providers[each.node]
        if not (each.provider == CPU and each.node in model.declined)
    ]
    unused = set(model.providers.values()) - {CPU, *(each.provider for each in placed)}
    faults += [f"No node runs on {provider}." for provider in sorted(unused)]
    if faults or ANNOTATION_RULES not in settings.session_config:
        return faults
    added = Counter((each.provider, each.op) for each in placed if not each.node and each.provider != CPU)
    faults = [f"onnxruntime adds a {printable(op)} node on {provider}." for provider, op in added - model.added]
    if faults or not model.cuts:
        return faults
    exposed = EditableModel(model.path)
    exposed.expose(model.cuts)
    apart = _placed(model, open_as_app(exposed, settings, custom_ops))
    # onnxruntime always copies a DequantizeLinear for each reader, and an output counts as one.
    changed = [each for each in (apart - placed) + (placed - apart) if not (each.node and placed[each] and apart[each])]
    # For a provider that wants channels last, it always adds, moves and cancels Transposes.
    changed = [each for each in changed if each.op != "Transpose"]
    return [f"{_title(each)} is changed by an optimizer across a cut." for each in changed]


def _placed(model: PlannedModel, session: Any) -> Counter[_Placed]:
    return Counter(
        _Placed(provider, origin_of(node, model.providers), node.op)
        for provider, nodes in nodes_by_provider(session).items()
        for node in nodes
    )


def origin_of(node: AssignedNode, known: Collection[str]) -> str | None:
    """The name in `known` from which onnxruntime derived this node's name, if there is one."""
    return next((name for name in (node.name, name_in_model(node.name)) if name in known), None)


def _title(placed: _Placed) -> str:
    op = printable(placed.op)
    return f"Node {quoted(placed.node)} ({op})" if placed.node else f"A new {op} node"
