"""Makes a cost table from a trace that onnxruntime's profiler wrote on a real device."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.basics.validation import validated
from partita.devices.cost_tables import CostTable, KindCosts
from partita.devices.table_builder import node_costs
from partita.execution.profiler.attribution import attribute
from partita.execution.profiler.kernels import Kernel
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.runtime.runtime_settings import short_name


def import_profile(graph: Graph, kernels: Sequence[Kernel], kind: str, provider: str | None) -> CostTable:
    """The times of the nodes that `provider` ran, as a table for devices of `kind`."""
    chosen = _chosen_provider(kernels, provider)
    found = attribute(graph, kernels)
    _check_same_model(kernels, found.traced)
    _check_shapes(graph, kernels)
    times = [
        (node, ms) for node, ms, ran in zip(graph.nodes, found.node_ms, found.providers, strict=True) if ran == chosen
    ]
    if not times:
        message = f"None of the kernels that {quoted(chosen)} ran could be traced to the model's nodes."
        raise InputError("wrong-model", f"{message} Give the model that was profiled.", "model")
    fields = {"kind": kind, "source": f"an onnxruntime profile of {chosen}", "nodes": node_costs(times)}
    return CostTable(format_version=1, kinds=[validated(KindCosts, fields, "kind", "The kind")])


def with_planning_names(kernels: Sequence[Kernel], model: Path) -> list[Kernel]:
    """The kernels under the names that Partita gives to nameless nodes.

    Both onnxruntime and Partita call such a node by its position, but onnxruntime doesn't count Constant nodes.
    """
    nodes = load(model, follow_links=True)[0].graph.node
    counted = [(position, node) for position, node in enumerate(nodes) if node.op_type != "Constant"]
    names = {
        f"{node.op_type}_{index}": f"{node.op_type}_{position}"
        for index, (position, node) in enumerate(counted)
        if not node.name
    }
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


def _check_same_model(kernels: Sequence[Kernel], traced: Sequence[bool]) -> None:
    """Refuses a profile in which most kernels, but for added and compiled ones, can't be traced to a node."""
    plain = [
        found
        for kernel, found in zip(kernels, traced, strict=True)
        if not (kernel.is_compiled or kernel.may_be_inserted)
    ]
    if 2 * sum(plain) < len(plain):
        message = (
            f"Only {sum(plain):,} of the profile's {len(plain):,} kernels are named after this model's nodes. "
            "Give the model that was profiled."
        )
        raise InputError("wrong-model", message, "model")


def _check_shapes(graph: Graph, kernels: Sequence[Kernel]) -> None:
    """Refuses a profile of other input shapes. Its times would be filed under the wrong shapes."""
    seen = {shape for kernel in kernels for shape in kernel.input_shapes}
    # Shape and Size may have been folded away.
    read = {
        tensor.name for node in graph.nodes if node.op not in ("Shape", "Size") for tensor in node.operands if tensor
    }
    for name in graph.inputs:
        tensor = graph.tensors[name]
        shape = tensor.assumed_shape
        if seen and name in read and tensor.kind == "tensor" and shape is not None and shape not in seen:
            message = (
                f"The input {quoted(name)} is taken to have the shape {list(shape)}, which nothing in the profile has. "
                "Give the profiled sizes with --shape or --dim."
            )
            raise InputError("wrong-shape", message, "shape")
