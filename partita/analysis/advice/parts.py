"""Proposes `--start` after a size that depends on the data, or `--end` before the last such sizes.

The tensors come from a minimum cut between the nodes before and after them. Each tensor that crosses has a price, and
so has each node that the part loses and an accelerator could run. It takes one maximum flow over nodes and tensors.
"""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import networkx as nx

from partita.analysis.advice.proposals import Proposal, in_place_of, stated_sizes
from partita.analysis.advice.static_shapes import with_fixed_inputs
from partita.basics.errors import listed, printable, quoted
from partita.bundles.opened_plan import OpenedPlan
from partita.modelgraph.data_sizes import READ_ONLY_SHAPES, DataSize, sized_by_data
from partita.modelgraph.graph import Dimension, Graph
from partita.modelgraph.open_sizes import fixing_options, sizes_from_data
from partita.planning.held_back import HeldBack, held_nodes, most_held_back
from partita.planning.layout import assignment_of
from partita.planning.problem import Problem

_WHOLE = 1_000_000
"""The price of losing all of the model's arithmetic. Prices are integers, since the flow is then exact."""
_TENSOR = _WHOLE // 20
"""The price of one more tensor at the cut. A lower one wins a little more work, for more tensors to hand over."""
_MOST_NODES = 20_000
"""A larger graph gets no cut, since the flow would take longer than all other advice."""
_BEFORE, _AFTER = -1, -2


def parts(opened: OpenedPlan) -> Iterator[Proposal]:
    problem, plan = opened.problem, opened.plan
    # State may be on both sides of a cut.
    if plan.state or len(problem.nodes) > _MOST_NODES or not (held := held_nodes(problem, opened.layout)):
        return
    if most := most_held_back(problem, held):
        yield from _starting_after(opened, most, held)
    elif not fixing_options(problem.graph):
        yield from _ending_before(opened, held)


def _starting_after(opened: OpenedPlan, most: HeldBack, held: Mapping[int, DataSize]) -> Iterator[Proposal]:
    whole, fixed = opened.problem.graph, with_fixed_inputs(opened.problem)
    wanted = {whole.nodes[position].name for position, size in held.items() if size.label == most.size.label}
    after = _nodes_after_cut(fixed.graph, {most.size.node.name}, (), wanted)
    start = _crossing(fixed.graph, after)
    if not start:
        return
    added, replaced = _settings_for(opened, fixed.graph, after, start)
    made = {name for node in whole.nodes if node.name in after for name in node.outputs}
    # An earlier output may depend on a start tensor too, and would bring its nodes along.
    if earlier := [name for name in whole.outputs if name not in made and _is_computed(whole, name)]:
        added["end"] = [name for name in whole.outputs if name in made]
        replaced += ["end"] * bool(opened.plan.part and opened.plan.part.end)
    before = " ".join(_flags({"end": list(dict.fromkeys([*start, *earlier]))}))
    yield _proposal(
        opened,
        fixed,
        after,
        title=f"Start after node {quoted(most.size.node.user_names[0])}, whose size depends on the data",
        how=(
            f"Add {' '.join(_flags(added))}, with your own sizes{in_place_of(replaced)}. "
            f"The nodes before that need a bundle of their own, made with {before}."
        ),
        added=added,
        replaced=replaced,
    )


def _settings_for(
    opened: OpenedPlan, fixed: Graph, after: Collection[str], start: list[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """The entries to add for a static part from `start`, by option, and the options that they replace."""
    whole, plan = opened.problem.graph, opened.plan
    read = {name for node in whole.nodes if node.name in after for name in node.inputs}
    replaced = [*stated_sizes(whole), *["variant"] * bool(plan.variants)]
    if plan.part and plan.part.start:
        # The bundle doesn't say which sizes were given for the earlier start, so all are given anew.
        inputs = [*start, *(name for name in whole.inputs if name in read)]
        shapes = {each.name: each.shape for each in plan.part.model_inputs if _is_static(each.shape)}
        shapes |= {name: list(whole.tensors[name].assumed_shape or ()) for name in inputs}
        start = [name for name in inputs if name in start or name in plan.part.start]
        texts = [_shape_setting(name, shape) for name, shape in shapes.items() if shape]
        return {"start": start, "shape": texts}, ["start", "shape", "dim", *replaced]
    # Arithmetic on the inputs' sizes must be folded, or the part would keep the nodes that lead to it.
    has_open_reads = any(fixed.tensors[name] != whole.tensors[name] for name in read.difference(start))
    sizes = fixing_options(whole) if has_open_reads else {}
    tensors = (whole.tensors[name] for name in start)
    texts = [_shape_setting(each.name, each.assumed_shape or ()) for each in tensors if not each.is_static]
    dims = [f"{name}={size}" for name, size in plan.variant.dims.items()]
    return {"start": start, "shape": texts + sizes.get("shape", []), "dim": dims + sizes.get("dim", [])}, replaced


def _is_computed(graph: Graph, tensor: str) -> bool:
    return tensor not in graph.inputs and not graph.tensors[tensor].constant


def _is_static(shape: Sequence[Dimension] | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _shape_setting(name: str, shape: Sequence[Dimension]) -> str:
    return f"{name}={'x'.join(map(str, shape))}"


def _ending_before(opened: OpenedPlan, held: Mapping[int, DataSize]) -> Iterator[Proposal]:
    problem, graph = opened.problem, opened.problem.graph
    sources = list(dict.fromkeys(size.node.name for size in held.values()))
    offloaded = {
        graph.nodes[position].name
        for instance, members in opened.layout
        if not problem.instances[instance].is_fallback
        for position in members
    }
    after = _nodes_after_cut(graph, (), sources, offloaded)
    kept = {node.name for node in graph.nodes} - after
    made = {name for node in graph.nodes if node.name in kept for name in node.outputs}
    end = list(dict.fromkeys([*(name for name in graph.outputs if name in made), *_crossing(graph, after)]))
    start = set(opened.plan.part.start if opened.plan.part else ())
    read = {name for node in graph.nodes if node.name in kept for name in node.inputs}
    lost = sum(node.flops for node in graph.nodes if node.name in after & offloaded)
    if not end or not start <= read or lost > sum(node.flops for node in graph.nodes if node.name in kept):
        return
    replaced = [*["end"] * bool(opened.plan.part and opened.plan.part.end), *["assume"] * bool(graph.stated_dimensions)]
    names = [problem.nodes[problem.node_index[name]].user_names[0] for name in sources]
    yield _proposal(
        opened,
        problem,
        kept,
        title=f"End before node {listed(names, 1)}, whose size depends on the data",
        how=f"Add {' '.join(_flags({'end': end}))}{in_place_of(replaced)}. Your app must then compute the rest.",
        added={"end": end},
        replaced=replaced,
    )


def _flags(options: Mapping[str, list[str]]) -> list[str]:
    # With a space, the command would take a name that starts with a dash for a flag.
    return [
        f"--{name}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}"
        for name, texts in options.items()
        for text in texts
    ]


def _proposal(
    opened: OpenedPlan,
    problem: Problem,
    kept: Collection[str],
    *,
    title: str,
    how: str,
    added: Mapping[str, list[str]],
    replaced: list[str],
) -> Proposal:
    """`problem` is the plan's, perhaps with its inputs fixed, and `kept` has the names of the part's nodes."""
    whole, assignment = opened.problem, assignment_of(opened.layout)
    left_out = {node.name for node in problem.nodes}.difference(kept)
    return Proposal(
        "part",
        title,
        printable(how),
        lambda: with_fixed_inputs(_part_of(problem, kept)),
        flags=_flags(added),
        add_options={name: texts for name, texts in added.items() if texts and name not in replaced},
        set_options={name: added.get(name, []) for name in replaced},
        left_out_ms=sum(
            whole.instances[instance].node_ms[position]
            for position, instance in enumerate(assignment)
            if whole.nodes[position].name in left_out
        ),
    )


def _nodes_after_cut(
    graph: Graph, before: Collection[str], after: Collection[str], wanted: Collection[str]
) -> set[str]:
    """Cut the graph so that the nodes in `before` and `after` are on those sides, and return the later side.

    The part is the side on which no node is forced. It should have the arithmetic of the nodes in `wanted`, and few
    others. No tensor leads back across the cut.
    """
    network: nx.DiGraph[int | str] = nx.DiGraph()
    network.add_nodes_from((_BEFORE, _AFTER))
    total = sum(node.flops for node in graph.nodes) or 1.0
    cuttable = _cuttable(graph)
    writers = {name: position for position, node in enumerate(graph.nodes) for name in node.outputs}
    for position, node in enumerate(graph.nodes):
        # An edge without a capacity is never cut.
        if node.name in before or node.name in after:
            network.add_edge(*((_BEFORE, position) if node.name in before else (position, _AFTER)))
        else:
            # Other work would bring its own open sizes into a later part. An earlier part may well keep some.
            price = 1 + round(_WHOLE * node.flops / total) * (node.name in wanted or not after)
            is_better_before = (node.name in wanted) == bool(after)
            network.add_edge(*((_BEFORE, position) if is_better_before else (position, _AFTER)), capacity=price)
        for name in filter(writers.__contains__, node.inputs):
            network.add_edge(writers[name], name, **({"capacity": _TENSOR} if name in cuttable else {}))
            network.add_edge(name, position)
            network.add_edge(position, writers[name])
    _, (_, later) = nx.minimum_cut(network, _BEFORE, _AFTER)
    return {node.name for position, node in enumerate(graph.nodes) if position in later}


def _cuttable(graph: Graph) -> set[str]:
    """The tensors that have their name from the user's model, a known type and rank, and no sizes as their values."""
    sized, shapes, found = sized_by_data(graph), set[str](), set[str]()
    in_functions = tuple(f"{call}/" for call, why in graph.removed_nodes.items() if why == "inlined")
    read_as_written = {name for node in graph.nodes if not node.origins for name in node.inputs}
    for node in graph.nodes:
        is_as_written = set(node.origins) <= {member.name for member in node.members}
        for tensor in map(graph.tensors.__getitem__, node.outputs):
            is_count = "int" in (tensor.dtype or "") and len(tensor.shape or ()) <= 1 and tensor.name not in sized
            if node.op in READ_ONLY_SHAPES or (tensor.is_static and node.inputs and shapes.issuperset(node.inputs)):
                shapes.add(tensor.name)
            elif (
                (is_as_written or tensor.name in read_as_written)
                and not tensor.name.startswith(in_functions)
                and tensor.dtype
                and tensor.kind == "tensor"
                and tensor.shape is not None
                and tensor.assumed_shape is not None
                and not is_count
            ):
                found.add(tensor.name)
    return found


def _crossing(graph: Graph, after: Collection[str]) -> list[str]:
    """The tensors that a node before the cut makes, and one after it reads."""
    read = {name for node in graph.nodes if node.name in after for name in node.inputs}
    return [name for node in graph.nodes if node.name not in after for name in node.outputs if name in read]


def _part_of(problem: Problem, kept: Collection[str]) -> Problem:
    """The problem with only these nodes. What they read from the others is an input, and what those read an output."""
    graph = problem.graph
    positions = [position for position, node in enumerate(graph.nodes) if node.name in kept]
    nodes, others = tuple(graph.nodes[at] for at in positions), [node for node in graph.nodes if node.name not in kept]
    made = {name for node in nodes for name in node.outputs}
    inputs = list(dict.fromkeys(name for node in nodes for name in node.inputs if name not in made))
    read_outside = (*graph.outputs, *(name for node in others for name in node.inputs))
    outputs = list(dict.fromkeys(name for name in read_outside if name in made))
    from_data = {label: size for label, size in sizes_from_data(graph).items() if label.rpartition("[")[0] in made}
    part = replace(
        graph,
        nodes=nodes,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        input_tree=inputs,
        output_tree=outputs,
        assumed_dimensions=from_data,
        removed_nodes={**graph.removed_nodes, **{name: "unused" for node in others for name in node.user_names}},
    )
    costs = [replace(cost, node_ms=tuple(cost.node_ms[at] for at in positions)) for cost in problem.costs]
    return Problem(part, problem.devices, costs, problem.options)
