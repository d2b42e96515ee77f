"""Bundles that exist only to be timed: a model whole, and cut, with every piece under one runtime."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from partita.basics.options.declaration import default_options
from partita.basics.progress import no_progress
from partita.bundles.bundle import Bundle
from partita.bundles.bundle_files import write_files
from partita.devices.cost_tables import CostLayers
from partita.devices.node_prices import price_graph
from partita.devices.spec import Device, DeviceList
from partita.devices.support import Support
from partita.execution.executor import Executor
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.piece_settings import piece_settings
from partita.execution.run_settings import engine_options
from partita.modelgraph.graph import Graph
from partita.modelgraph.model import Model
from partita.planning.contract import ModelPartitioner
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.placement import Placement
from partita.planning.problem import Problem
from partita.planning.variants.joint_problem import plan_variants
from partita.planning.variants.variant import Planned, Variant
from partita.runtime.runtime_settings import Runtime

CustomOps = Sequence[str | os.PathLike[str]]
_DEVICE = "profiled"


@dataclass(frozen=True)
class ProfilingBundle(Bundle):
    def open(self, runtime: Runtime, custom_ops: CustomOps = ()) -> Executor:
        """An executor that runs one piece at a time, each under `runtime`."""
        options = engine_options(self.plan, executor="simple", custom_ops=custom_ops)
        return Executor(self, replace(options, runtimes=dict.fromkeys(options.runtimes, runtime)))

    def load_whole(
        self, runtime: Runtime, custom_ops: CustomOps, adjust: Callable[[Any], None] | None = None
    ) -> LoadedPiece:
        """Loads the one piece of an uncut model as the executor would, for a look at its session."""
        (subgraph,), (settings,) = self.plan.subgraphs, piece_settings(self.plan)
        return LoadedPiece(0, subgraph, self.folder, runtime, settings, custom_ops, adjust=adjust)

    @property
    def launches(self) -> int:
        return len(self.plan.subgraphs)

    @property
    def moves(self) -> int:
        return sum(instance.moved_tensors for instance in self.plan.instances)

    @property
    def moved_bytes(self) -> int:
        return sum(instance.moved_bytes for instance in self.plan.instances)


@dataclass(frozen=True)
class Cut:
    sides: Sequence[int]
    """The instance of each node, by their positions."""
    in_order: bool = False
    """Whether each run of nodes on one side is a subgraph. If not, they are grouped into few."""


def whole(graph: Graph) -> Cut:
    return Cut([0] * len(graph.nodes))


def slices(graph: Graph, count: int) -> Cut:
    """A cut into equal runs of nodes, on two instances in turn. None ends while a tensor of unknown type is live."""
    last_reader = {name: position for position, node in enumerate(graph.nodes) for name in node.inputs}
    sides: list[int] = []
    side = current = 0
    untyped_until = -1
    for position, node in enumerate(graph.nodes):
        due = position * count // len(graph.nodes)
        if due > current and position > untyped_until:
            side, current = 1 - side, due
        sides.append(side)
        untyped = [last_reader.get(name, -1) for name in node.outputs if graph.tensors[name].dtype is None]
        untyped_until = max([untyped_until, *untyped])
    return Cut(sides, in_order=True)


def by_support(graph: Graph, devices: DeviceList) -> Cut:
    """A cut that puts each node on the first device that supports it, or else on the last."""
    supports = [Support(device) for device in devices.devices[:-1]]
    return Cut(
        [
            next((side for side, support in enumerate(supports) if support.refusal(node) is None), len(supports))
            for node in graph.nodes
        ]
    )


class _GivenCut(ModelPartitioner):
    name = "trial"

    def __init__(self, cut: Cut) -> None:
        self._cut = cut

    def place(self, problem: Problem) -> Placement:
        sides = self._cut.sides
        runs: list[list[str]] = []
        for position, node in enumerate(problem.nodes):
            if position == 0 or sides[position] != sides[position - 1]:
                runs.append([])
            runs[-1].append(node.name)
        instances = {node.name: problem.instances[side].name for node, side in zip(problem.nodes, sides, strict=True)}
        return Placement(instances, runs if self._cut.in_order else None)


def plan_cut(model: Model, cut: Cut) -> Planned:
    """A plan that asks only for the inputs which something reads. It takes a fixed cache as a plain input."""
    graph = model.graph
    read = {*graph.outputs, *(name for node in graph.nodes for name in node.inputs)}
    inputs = [name for name in graph.inputs if name in read]
    graph = replace(graph, inputs=tuple(inputs), input_tree=inputs, cache=None)
    devices = DeviceList(devices=[Device(name=_DEVICE, count=max(cut.sides) + 1, ops="*")])
    problem = Problem(graph, devices, price_graph(graph, devices, CostLayers()), default_options(PlanOptions))
    return plan_variants([Variant(model)], devices, lambda _: problem, _GivenCut(cut))


def write_cut(model: Model, cut: Cut, folder: Path) -> ProfilingBundle:
    folder.mkdir()
    return ProfilingBundle(folder, write_files(plan_cut(model, cut), folder, no_progress))
