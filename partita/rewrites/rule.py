"""Defines `RewriteRule`, and the helpers that built-in rules are declared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from partita.modelgraph.graph import Node
from partita.rewrites.rule_types import Value
from partita.rewrites.site import Site

Build: TypeAlias = Callable[[Site], Value | Sequence[Value | None]]


@dataclass(frozen=True)
class RewriteRule:
    """One way to write an operator with others.

    `build` gets a `Site`, makes nodes with `site.op`, and returns the node's result, or a list with one for each
    output. The framework rewrites those nodes further if need be, asks the device about them, compares their results
    with the node's own, and uses them if the plan gets better. The same node must always give the same nodes.
    """

    name: str
    op: str
    """The operator that it replaces, named as in a devices file: "HardSwish", "com.microsoft:QuickGelu"."""
    build: Build
    max_error: float | None = None
    """The largest absolute error, if it is an approximation."""

    def covers(self, node: Node) -> bool:
        return node.op == self.op


@dataclass(frozen=True)
class BuiltInRule(RewriteRule):
    makes: tuple[str, ...] = ()
    """The operators that the rule usually needs. Advice goes by these, since it has no model to try it on."""
    when: Callable[[Node], object] = field(default=lambda node: True)
    """Which nodes the rule is for. It isn't tried on others, so no reason is reported for them."""

    def covers(self, node: Node) -> bool:
        return node.op == self.op and bool(self.when(node))


def has_constant(position: int) -> Callable[[Node], bool]:
    """Return a test of whether a node's input at that position is constant."""
    return lambda node: any(tensor and tensor.constant for tensor in node.operands[position : position + 1])


def built_in(
    name: str,
    op: str,
    makes: str,
    build: Build,
    when: Callable[[Node], object] = lambda node: True,
    max_error: float | None = None,
) -> BuiltInRule:
    """Declare a rule. `makes` has operator names, separated by spaces."""
    return BuiltInRule(name, op, build, max_error, tuple(makes.split()), when)
