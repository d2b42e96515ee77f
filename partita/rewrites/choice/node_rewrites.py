"""Every rewrite that would bring a node of one model onto a device that refuses it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from partita.basics.errors import printable
from partita.basics.progress import Progress
from partita.devices.spec import Device, DeviceList
from partita.devices.support import NOT_ASKED, Refusal, Support
from partita.modelgraph.graph import Node
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement
from partita.rewrites.catalog import BUILT_IN_RULES
from partita.rewrites.choice.user_constraints import UserConstraints
from partita.rewrites.excerpt import Excerpt
from partita.rewrites.expansion import Expansion
from partita.rewrites.folds import foldable_chains
from partita.rewrites.forms.search import SupportCheck
from partita.rewrites.installed_rules import installed_rules
from partita.rewrites.masks.masked_regions import masked_regions
from partita.rewrites.rewriter import NOTHING_APPLIES, Rewriter
from partita.rewrites.rule_types import NotCoveredError
from partita.rewrites.unit_rewriter import UnitRewriter


@dataclass(frozen=True, slots=True, eq=False)
class NodeRewrite:
    """New nodes that a device accepts, in place of one node or a few that it refuses."""

    device: int
    nodes: tuple[Node, ...]
    expansion: Expansion
    replacement: Replacement
    is_required: bool
    """Whether one of the nodes can't run as it is: no device takes it, or it is pinned to one that doesn't."""


class NodeRewrites:
    """Tries the folds and the rules on each node that a device refuses."""

    def __init__(
        self, model: OnnxModel, devices: DeviceList, constraints: UserConstraints, approximate: bool, progress: Progress
    ) -> None:
        self._model, self._constraints, self._devices = model, constraints, devices.devices
        graph = model.graph
        self._needed = {*graph.outputs, *(name for node in graph.nodes for name in node.inputs)}
        self._supports = [Support(device) for device in self._devices]
        self._refusing = {
            node.name: {index for index, support in enumerate(self._supports) if support.refusal(node)}
            for node in graph.nodes
        }
        self.reasons: dict[str, str] = {}
        """By node: why it has no rewrite, for the first device that has none."""
        self.all: list[NodeRewrite] = []
        """In the devices' order."""
        rules = (*BUILT_IN_RULES, *installed_rules())
        for index, device in enumerate(self._devices):
            settings = rules, approximate, support_check(device, constraints.barred_operators(index)), device.target
            rewriter, self._units = Rewriter(*settings, with_signatures=device.is_answered), UnitRewriter(*settings)
            self.all += self._for_device(index, rewriter, progress)

    def refuses(self, device: int, names: Iterable[str]) -> bool:
        """Whether the model has one of these nodes, and the device refuses it."""
        return any(device in self._refusing.get(name, ()) for name in names)

    def _for_device(self, device: int, rewriter: Rewriter, progress: Progress) -> Iterator[NodeRewrite]:
        """Chains that fold into one node come first, then each node that none of them covers."""
        graph = self._model.graph
        # What accuracy keeps off a device stays off it in any form.
        finding = self._supports[device].finding
        refused = {node.name: node for node in graph.nodes if device in self._refusing[node.name] and not finding(node)}
        folded: set[str] = set()
        plain = {name: node for name, node in refused.items() if not node.members}
        for chains in (*foldable_chains(graph, plain), *([region] for region in masked_regions(graph, plain))):
            if rewrite := next(filter(None, (self._rewrite(device, rewriter, chain) for chain in chains)), None):
                folded.update(node.name for node in rewrite.nodes)
                yield rewrite
        for position, node in enumerate(refused.values()):
            progress("rewriting", position / len(refused))
            is_open = node.name not in folded and rewriter.has_rule(self._model, node)
            if is_open and (rewrite := self._rewrite(device, rewriter, [node])):
                yield rewrite

    def _rewrite(self, device: int, rewriter: Rewriter, nodes: Sequence[Node]) -> NodeRewrite | None:
        try:
            for node in nodes:
                if obstacle := self._obstacle(node, device):
                    raise NotCoveredError(obstacle if len(nodes) == 1 else f"of the nodes to fold, {obstacle}")
            if nodes[0].members:
                excerpt, expansion = self._units.expand(self._model, nodes[0])
            else:
                excerpt = Excerpt(self._model, nodes, self._needed, self._model.value_of)
                expansion = rewriter.expand(excerpt)
            replacement = expansion.placed(excerpt)
            if (replacement.aliases or len(nodes) > 1) and self._constraints.names_a_tensor_of(nodes):
                raise NotCoveredError("the partition config names one of its tensors")
        except NotCoveredError as error:
            for node in nodes:
                if device in self._refusing[node.name] and str(error) != NOTHING_APPLIES:
                    self.reasons.setdefault(node.name, f"{printable(self._devices[device].name)}: {error}")
            return None
        is_required = any(
            len(self._refusing[node.name]) == len(self._devices) or self._constraints.is_pinned(node)
            for node in nodes
            if device in self._refusing[node.name]
        )
        return NodeRewrite(device, tuple(nodes), expansion, replacement, is_required)

    def _obstacle(self, node: Node, device: int) -> str | None:
        if node.name in self._model.failures:
            return "its inputs don't fit it"
        return self._constraints.obstacle(node, device)


def support_check(device: Device, barred: set[str]) -> SupportCheck:
    # New nodes are checked by what they are, whatever their names.
    support = Support(device.model_copy(update={"nodes": []}))

    def refusal_of(node: Node) -> Refusal | None:
        if node.op in barred:
            return Refusal("operator", "a pin or a rule keeps that off the device", node.op)
        refusal = support.refusal(node)
        # What a provider has yet to see gets its chance. It is checked again inside the whole model.
        return refusal if refusal and refusal.message != NOT_ASKED else None

    return refusal_of
