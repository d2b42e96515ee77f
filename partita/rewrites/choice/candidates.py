"""The rewrites to choose among. Each replaces the same nodes in every variant that needs it.

A rewrite is worked out for each variant by itself, since its new nodes may have the sizes built in.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from partita.basics.errors import InputError, printable
from partita.basics.progress import Progress
from partita.devices.spec import DeviceList
from partita.devices.support import Support
from partita.modelgraph.graph import Node
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement
from partita.planning.variants.variant import Variant
from partita.rewrites.choice.node_rewrites import NodeRewrite, NodeRewrites
from partita.rewrites.choice.user_constraints import UserConstraints
from partita.rewrites.expansion import sharing_weights
from partita.rewrites.forms.cancel_pairs import cancel_pairs
from partita.rewrites.forms.form import CONVERSIONS

Variants: TypeAlias = Sequence[Variant[OnnxModel]]


@dataclass(frozen=True, slots=True, eq=False)
class CandidateRewrite:
    """A rewrite that would bring some nodes onto a device, in all the variants."""

    device: int
    nodes: tuple[Node, ...]
    forms: dict[str, NodeRewrite]
    """By the variant's name. A variant has none if it lacks the nodes, or if the device takes them as they are."""

    @property
    def is_required(self) -> bool:
        return any(form.is_required for form in self.forms.values())

    @property
    def rules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rule for form in self.forms.values() for rule in form.expansion.rules))


RewriteSet: TypeAlias = frozenset[CandidateRewrite]


def compatible(candidates: Iterable[CandidateRewrite]) -> RewriteSet:
    """Each candidate whose nodes no earlier one replaces."""
    taken: set[str] = set()
    chosen = []
    for candidate in candidates:
        if taken.isdisjoint(names := [node.name for node in candidate.nodes]):
            taken.update(names)
            chosen.append(candidate)
    return frozenset(chosen)


class Candidates:
    """Every candidate rewrite of a model, and why the other refused nodes have none."""

    def __init__(
        self,
        variants: Variants,
        devices: DeviceList,
        constraints: Sequence[UserConstraints],
        approximate: bool,
        progress: Progress,
    ) -> None:
        """`constraints` is by variant."""
        self._variants, self._devices = variants, devices.devices
        found = {
            variant.name: NodeRewrites(variant.model, devices, own, approximate, progress)
            for variant, own in zip(variants, constraints, strict=True)
        }
        self.reasons = _joint_reasons(found)
        """By node: why it can't be rewritten, for the first device for which it can't."""
        self.all = list(self._in_all_variants(found))
        """In the devices' order."""
        self._ranks = {candidate: rank for rank, candidate in enumerate(self.all)}
        self._cancelling = [partial(cancel_pairs, fixed=own.named_nodes()) for own in constraints]
        self.with_cuts: set[CandidateRewrite] = set()
        """The candidates that leave a Reshape or a Cast to another device. `drop_refused` finds them."""

    def ordered(self, candidates: Iterable[CandidateRewrite]) -> list[CandidateRewrite]:
        return sorted(candidates, key=self._ranks.__getitem__)

    def applied(self, chosen: RewriteSet) -> Variants:
        """The variants with these rewrites made."""
        ordered, rewritten = self.ordered(chosen), []
        for variant, cancel in zip(self._variants, self._cancelling, strict=True):
            replacements = [each.forms[variant.name].replacement for each in ordered if variant.name in each.forms]
            shared = list(sharing_weights(replacements))
            model = variant.model.replaced(shared, cancel) if shared else variant.model
            rewritten.append(replace(variant, model=model))
        return rewritten

    def batches(self) -> Iterator[tuple[RewriteSet, Variants]]:
        """Each candidate once, in a set with as many others as go together, and the variants that the set makes."""
        unseen = self.all
        while unseen:
            batch = compatible(unseen)
            unseen = [candidate for candidate in unseen if candidate not in batch]
            try:
                yield batch, self.applied(batch)
            except InputError as error:
                if error.code != "too-many-nodes":
                    raise

    def drop_refused(self) -> Variants | None:
        """Drops each candidate whose new nodes its device refuses once they are inside the whole model.

        Returns the variants with all compatible candidates applied, if the check happened to make them.
        """
        supports = [Support(device) for device in self._devices]
        refused: set[CandidateRewrite] = set()
        first: dict[RewriteSet, Variants] = {}
        for batch, variants in self.batches():
            first = first or {batch: variants}
            for variant in variants:
                owners = {node.name: each for each in batch if variant.name in each.forms for node in each.nodes}
                failures = variant.model.failures
                for node in variant.model.graph.nodes:
                    owner = next((owners[name] for name in node.origins if name in owners), None)
                    refusal = owner and supports[owner.device].refusal(node)
                    if owner and refusal and _may_run_elsewhere(node, owner, supports):
                        self.with_cuts.add(owner)
                    elif owner and (why := refusal.message if refusal else failures.get(node.name)):
                        refused.add(owner)
                        reason = self.reason(owner, f"it would need {printable(node.op)} ({why})")
                        self.reasons |= {each.name: reason for each in owner.nodes}
        self.all = [candidate for candidate in self.all if candidate not in refused]
        return first.get(compatible(self.all))

    def reason(self, candidate: CandidateRewrite, why: str) -> str:
        return f"{printable(self._devices[candidate.device].name)}: {why}"

    def _in_all_variants(self, found: dict[str, NodeRewrites]) -> Iterator[CandidateRewrite]:
        """Variants share a placement, so a rewrite is of use only if it leaves no variant with a refused node."""
        forms: dict[tuple[int, tuple[str, ...]], dict[str, NodeRewrite]] = {}
        for variant, rewrites in found.items():
            for form in rewrites.all:
                forms.setdefault((form.device, tuple(node.name for node in form.nodes)), {})[variant] = form
        for (device, names), own in sorted(forms.items(), key=lambda item: item[0][0]):
            candidate = CandidateRewrite(device, next(iter(own.values())).nodes, _named_apart(own, len(found)))
            unmet = [name for name, each in found.items() if name not in own and each.refuses(device, names)]
            if not unmet:
                yield candidate
                continue
            for name in names:
                self.reasons.setdefault(
                    name, self.reason(candidate, f"the rule doesn't apply in the variant {unmet[0]}")
                )


def _may_run_elsewhere(node: Node, owner: CandidateRewrite, supports: Sequence[Support]) -> bool:
    """Whether a refused new node only leads into a form or out of it, and another device may take it."""
    is_free = (
        node.op in CONVERSIONS and not owner.is_required and any(map(_has_more_than_conversions, owner.forms.values()))
    )
    return is_free and any(support.refusal(node) is None for support in supports)


def _has_more_than_conversions(form: NodeRewrite) -> bool:
    return any(node.op_type not in CONVERSIONS for node in form.replacement.nodes)


def _joint_reasons(found: dict[str, NodeRewrites]) -> dict[str, str]:
    """Each node's first reason. It names its variant, unless all have the same."""
    reasons: dict[str, str] = {}
    for variant, rewrites in found.items():
        for node, reason in rewrites.reasons.items():
            is_common = all(each.reasons.get(node) == reason for each in found.values())
            reasons.setdefault(node, reason if is_common else f"{reason}, in the variant {variant}")
    return reasons


def _named_apart(forms: dict[str, NodeRewrite], variants: int) -> dict[str, NodeRewrite]:
    """Gives each variant's new nodes names of their own, unless all variants have the same new nodes.

    The joint graph takes nodes of one name for one node. An LSTM that is unrolled to two lengths would otherwise have
    nodes of one name in two roles, which would be placed together and have their times added up.
    """
    if len(forms) == variants and len({_wiring(form.replacement) for form in forms.values()}) == 1:
        return forms
    named = {}
    for variant, form in forms.items():
        nodes = deepcopy(list(form.replacement.nodes))
        for node in nodes:
            node.name = f"{variant}/{node.op_type}"
        named[variant] = replace(form, replacement=replace(form.replacement, nodes=nodes))
    return named


def _wiring(replacement: Replacement) -> Hashable:
    """The new nodes' operators and edges. Their constants are left out, since those may hold sizes."""
    constants = {weight.name for weight in replacement.weights}
    return tuple(
        (node.domain, node.op_type, tuple(name for name in node.input if name not in constants), tuple(node.output))
        for node in replacement.nodes
    )
