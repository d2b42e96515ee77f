"""Finds the forms of a node that a device accepts.

The refusal says which kinds of condition the node fails, and only the changes that can meet those are tried. Each kind
of change is tried on the node, and on every refused form that the earlier kinds gave, so changes combine. A try is one
test of support, and a node has a few hundred at most.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from typing import TypeAlias

from partita.devices.conditions import RefusalKind
from partita.devices.support import Refusal
from partita.modelgraph.graph import Node
from partita.rewrites.forms.form import Form
from partita.rewrites.forms.operands import in_wider_types, with_constants, with_int32_indices, without_broadcast
from partita.rewrites.forms.ranks import in_other_ranks

SupportCheck: TypeAlias = Callable[[Node], Refusal | None]
"""Returns why the device refuses a node, or None if it accepts the node."""
_Change: TypeAlias = Callable[[Node], Iterator[tuple[str, Node]]]

_MAX_FORMS = 3
"""The most forms that are built and checked. With a provider, each one that it declines costs a round of asking."""
_FORMS_PER_CHANGE_TO_ASK = 2
"""A provider doesn't say what would do, so only the likeliest forms of each kind are put to it."""
_MENDABLE: frozenset[RefusalKind] = frozenset({"constant-input", "data-type", "rank", "size", "attribute", "provider"})


def may_have_forms(refusal: Refusal | None) -> bool:
    return refusal is not None and not _MENDABLE.isdisjoint(refusal.conditions)


def accepted_forms(node: Node, refusal_of: SupportCheck, known: Collection[str] = ()) -> list[Form]:
    """Return the best few forms of a refused node. `known` has its inputs whose values inference found."""
    return list(islice(_accepted(node, refusal_of, known), _MAX_FORMS))


def _accepted(node: Node, refusal_of: SupportCheck, known: Collection[str]) -> Iterator[Form]:
    # From the cheapest to the dearest. A rule can name an axis or a constant's value, which count as attributes.
    changes: list[tuple[_Change, set[RefusalKind]]] = [
        (partial(with_constants, known=known), {"constant-input", "attribute"}),
        (with_int32_indices, {"data-type"}),
        (in_wider_types, {"data-type"}),
        (in_other_ranks, {"rank", "size", "attribute"}),
        (without_broadcast, {"rank", "size"}),
    ]
    refused = [(Form((node,)), refusal.conditions)] if (refusal := refusal_of(node)) else []
    for change, kinds in changes:
        for form, failed in list(refused):
            count = None if kinds & failed else _FORMS_PER_CHANGE_TO_ASK if "provider" in failed else 0
            for name, changed in islice(change(form.node), count):
                new = form.then(name, changed)
                if refusal := refusal_of(new.node):
                    refused.append((new, refusal.conditions))
                else:
                    yield new
