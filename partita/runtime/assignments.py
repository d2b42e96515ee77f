"""Which of a session's nodes its provider took, and which it left to the CPU."""

import re
from dataclasses import dataclass
from typing import Any

_SUFFIX = re.compile(r"(_token_\d+|/duplicated|/\w+(Fusion|Transformer)/?)+$")


@dataclass(frozen=True)
class AssignedNode:
    name: str
    """Its name after optimization, which may have made the node, or added a suffix such as `_token_3`."""
    op: str
    """Its operator, with the domain if that isn't ONNX's own: `com.microsoft:Gelu`."""


@dataclass(frozen=True)
class Assignment:
    partitions: tuple[tuple[AssignedNode, ...], ...]
    """What the provider took. One that compiles has an entry for each partition, and others one for each node."""
    declined: tuple[AssignedNode, ...]

    @property
    def taken(self) -> list[AssignedNode]:
        return [node for partition in self.partitions for node in partition]


def assignment_of(session: Any) -> Assignment:
    """Reads the assignment of a session that `open_session` made on any provider but the CPU."""
    provider = session.get_providers()[0]
    partitions, declined = [], list[AssignedNode]()
    for entry in session.get_provider_graph_assignment_info():
        nodes = tuple(AssignedNode(node.name, _operator(node)) for node in entry.get_nodes())
        if entry.ep_name == provider:
            partitions.append(nodes)
        else:
            declined += nodes
    return Assignment(tuple(partitions), tuple(declined))


def nodes_by_provider(session: Any) -> dict[str, list[AssignedNode]]:
    """The nodes that each of a session's providers took, if the session recorded its assignment."""
    taken: dict[str, list[AssignedNode]] = {}
    for entry in session.get_provider_graph_assignment_info():
        taken.setdefault(entry.ep_name, []).extend(
            AssignedNode(each.name, _operator(each)) for each in entry.get_nodes()
        )
    return taken


def name_in_model(name: str) -> str:
    """A node's name without the suffixes that onnxruntime added. A fused node has the name of one of its parts."""
    return _SUFFIX.sub("", name)


def _operator(node: Any) -> str:
    # A provider that wants channels last gets the model's own nodes back under this domain.
    is_plain = node.domain in ("", "ai.onnx", "com.ms.internal.nhwc")
    return str(node.op_type) if is_plain else f"{node.domain}:{node.op_type}"
