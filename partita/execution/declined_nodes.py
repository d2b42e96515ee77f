"""Nodes that the plan gave to a device, and that its provider left to the CPU."""

from collections.abc import Collection, Iterable, Sequence

from partita.basics.errors import RunError, printable, quoted
from partita.basics.quantities import counted
from partita.basics.records import Record
from partita.runtime.assignments import AssignedNode, name_in_model
from partita.runtime.runtime_settings import Runtime, short_name

_MOST_NAMED = 8


class Declined(Record):
    device: str
    provider: str
    strict: bool
    node: str
    op: str
    subgraph: int | None = None


def declined_on(
    device: str, runtime: Runtime, nodes: Iterable[AssignedNode], known: Collection[str], subgraph: int | None = None
) -> list[Declined]:
    """Records of the declined nodes. One to whose name onnxruntime added a suffix gets its `known` name back."""
    provider, strict = short_name(runtime.provider), bool(runtime.strict)
    return [
        Declined(device=device, provider=provider, strict=strict, node=name, op=node.op, subgraph=subgraph)
        for node in nodes
        for name in [node.name if node.name in known else name_in_model(node.name)]
    ]


def fallback_messages(declined: Sequence[Declined]) -> list[str]:
    """A message for each device that has declined nodes."""
    by_device: dict[str, list[Declined]] = {}
    for each in declined:
        by_device.setdefault(each.device, []).append(each)
    return [_message(nodes) for nodes in by_device.values()]


def check_strict(declined: Sequence[Declined]) -> None:
    if messages := fallback_messages([each for each in declined if each.strict]):
        raise RunError("provider-declined", " ".join(messages), "devices")


def _message(nodes: Sequence[Declined]) -> str:
    first = nodes[0]
    named = ", ".join(f"{quoted(each.node)} ({printable(each.op)})" for each in nodes[:_MOST_NAMED])
    more = f" and {len(nodes) - _MOST_NAMED:,} more" if len(nodes) > _MOST_NAMED else ""
    outcome = "which runtime.strict forbids" if first.strict else "so the CPU stands in"
    return (
        f"The provider {quoted(first.provider)} declined {counted(len(nodes), 'node')} of {quoted(first.device)}, "
        f"{outcome}: {named}{more}. Narrow that device's ops, or set ask_provider, and partition again."
    )
