"""Makes a cost table from a profile that onnxruntime or trtexec wrote on a real device."""

from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path

from onnx import GraphProto

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.basics.validation import validated
from partita.devices.cost_tables import CostTable, KindCosts
from partita.devices.table_builder import node_costs
from partita.execution.profiler.attribution import attribute
from partita.execution.profiler.kernels import Kernel, Run, median_run
from partita.execution.profiler.optimized_graph import with_likeliest_tensors
from partita.execution.profiler.trtexec_layers import TRTEXEC
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.runtime.runtime_settings import short_name


def import_profile(graph: Graph, model: Path, runs: Sequence[Run], kind: str, provider: str | None) -> CostTable:
    """The times of the nodes that `provider` ran, as a table for devices of `kind`."""
    kernels = median_run(_runs_at_size(graph, runs))
    chosen = _chosen_provider(kernels, provider)
    written = load(model, follow_links=True)[0].graph
    given_names = {node.name for node in written.node if node.name}
    kernels = with_likeliest_tensors(kernels, model, given_names, _named_sizes(graph, written))
    kernels = _with_planning_names(kernels, written, given_names)
    found = attribute(graph, kernels)
    _check_same_model(kernels, found.traced, given_names)
    _check_shapes(graph, kernels)
    times = [
        (node, ms) for node, ms, ran in zip(graph.nodes, found.node_ms, found.providers, strict=True) if ran == chosen
    ]
    if not times:
        message = f"None of the kernels that {quoted(chosen)} ran could be traced to the model's nodes."
        raise InputError("wrong-model", f"{message} Give the model that was profiled.", "model")
    source = "a trtexec profile" if chosen == TRTEXEC else f"an onnxruntime profile of {chosen}"
    if any(kernel.is_wait and kernel.provider == chosen for kernel in kernels):
        source += ", whose time on the device is divided by estimates"
    fields = {"kind": kind, "source": source, "nodes": node_costs(times)}
    return CostTable(format_version=1, kinds=[validated(KindCosts, fields, "kind", "The kind")])


def _runs_at_size(graph: Graph, runs: Sequence[Run]) -> list[Run]:
    """The runs whose shapes agree best with the graph's. The profile's first is a warm-up, left out if others do."""
    shapes = {tensor.assumed_shape for tensor in graph.tensors.values() if not tensor.constant}
    inputs = set(_input_shapes(graph).values())

    def agreement(run: Run) -> tuple[int, int]:
        seen = [shape for kernel in run for shape in kernel.input_shapes]
        return len(inputs.intersection(seen)), sum(shape in shapes for shape in seen)

    scores = [agreement(run) for run in runs]
    best = max(scores)
    return [run for run, score in zip(runs[1:], scores[1:], strict=True) if score == best] or [runs[0]]


def _named_sizes(graph: Graph, written: GraphProto) -> dict[str, int]:
    """The sizes that the graph has for the named dimensions of the model's inputs."""
    return {
        dimension.dim_param: size
        for value in written.input
        if value.name in graph.tensors
        for dimension, size in zip(
            value.type.tensor_type.shape.dim, graph.tensors[value.name].assumed_shape or (), strict=False
        )
        if dimension.dim_param
    }


def _with_planning_names(kernels: Sequence[Kernel], written: GraphProto, given_names: Set[str]) -> list[Kernel]:
    """The kernels under the names that Partita gives to nameless nodes.

    Both onnxruntime and Partita call such a node by its position, but onnxruntime doesn't count Constant nodes.
    """
    counted = [(position, node) for position, node in enumerate(written.node) if node.op_type != "Constant"]
    names = {
        f"{node.op_type}_{index}": f"{node.op_type}_{position}"
        for index, (position, node) in enumerate(counted)
        if not node.name
    }
    # The position of a nameless node that an optimizer added could be taken for that of one of the model's.
    added = {f"{kernel.op}_{kernel.index}" for kernel in kernels} - given_names
    names = dict.fromkeys(added, "") | names
    return [replace(kernel, name=names.get(kernel.name, kernel.name)) for kernel in kernels]


def _chosen_provider(kernels: Sequence[Kernel], wanted: str | None) -> str:
    providers = {short_name(kernel.provider): kernel.provider for kernel in kernels}
    if wanted is None and len(providers) == 1:
        return kernels[0].provider
    if wanted is not None and short_name(wanted) in providers:
        return providers[short_name(wanted)]
    hint = did_you_mean(short_name(wanted), providers) if wanted else ""
    message = f"The profile has the times of {listed(sorted(providers))}. Choose one with --provider.{hint}"
    raise InputError("bad-option", message, "provider")


def _check_same_model(kernels: Sequence[Kernel], traced: Sequence[bool], given_names: Set[str]) -> None:
    """Refuses a profile in which most kernels, but for added and compiled ones, can't be traced to a node."""
    plain = [
        found or bool(kernel.outputs) or kernel.name in given_names
        for kernel, found in zip(kernels, traced, strict=True)
        if not (kernel.is_compiled or kernel.may_be_inserted or kernel.is_wait)
    ]
    if 2 * sum(plain) < len(plain):
        message = (
            f"Only {sum(plain):,} of the profile's {len(plain):,} kernels come from this model's nodes. "
            "Give the model that was profiled."
        )
        raise InputError("wrong-model", message, "model")


def _check_shapes(graph: Graph, kernels: Sequence[Kernel]) -> None:
    """Refuses a profile of other input shapes. Its times would be filed under the wrong shapes."""
    seen = {shape for kernel in kernels for shape in kernel.input_shapes}
    for name, shape in _input_shapes(graph).items():
        if seen and shape not in seen:
            message = (
                f"The input {quoted(name)} is taken to have the shape {list(shape)}, which nothing in the profile has. "
                "Give the profiled sizes with --shape or --dim."
            )
            raise InputError("wrong-shape", message, "shape")


def _input_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    """The shapes of the inputs that some kernel must read. Shape and Size may have been folded away."""
    read = {
        tensor.name for node in graph.nodes if node.op not in ("Shape", "Size") for tensor in node.operands if tensor
    }
    tensors = [graph.tensors[name] for name in graph.inputs if name in read]
    return {
        each.name: each.assumed_shape for each in tensors if each.kind == "tensor" and each.assumed_shape is not None
    }
