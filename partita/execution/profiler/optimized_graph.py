"""Finds kernels in onnxruntime's optimized graph, which has the names of their tensors. A profile has none."""

import tempfile
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from partita.execution.profiler.kernels import COPIES, Kernel
from partita.runtime.runtime_settings import Fuser
from partita.runtime.sessions import never_prepack, open_stock_session

_FILE = "optimized.onnx"


def save_optimized(folder: Path, options: Any) -> None:
    """Makes a session write its optimized graph as it starts."""
    options.optimized_model_filepath = str(folder / _FILE)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")


def saved_nodes(folder: Path) -> Sequence[onnx.NodeProto]:
    return list(onnx.load(folder / _FILE, load_external_data=False).graph.node)


def with_tensors(kernels: Sequence[Kernel], nodes: Sequence[onnx.NodeProto], given_names: Set[str]) -> list[Kernel]:
    """The kernels, with the tensors of their nodes in an optimized graph.

    A name that the model gave identifies a node. Those that optimizers give have serial numbers, which differ between
    machines. So the other kernels of an operator are paired with its nodes in running order, if they are as many.
    """

    def group(name: str, op: str) -> tuple[str, str]:
        return name if name in given_names else "", op

    nodes_by_group: dict[tuple[str, str], list[onnx.NodeProto]] = {}
    for node in nodes:
        nodes_by_group.setdefault(group(node.name, node.op_type), []).append(node)
    positions_by_group: dict[tuple[str, str], list[int]] = {}
    for position, kernel in enumerate(kernels):
        positions_by_group.setdefault(group(kernel.name, kernel.op), []).append(position)
    found = list(kernels)
    for key, positions in positions_by_group.items():
        peers = nodes_by_group.get(key, [])
        if len(peers) != len(positions):
            continue
        by_name = {node.name: node for node in peers}
        if by_name.keys() == {kernels[position].name for position in positions}:
            peers = [by_name[kernels[position].name] for position in positions]
        for position, node in zip(positions, peers, strict=True):
            inputs, outputs = tuple(filter(None, node.input)), tuple(filter(None, node.output))
            found[position] = replace(kernels[position], inputs=inputs, outputs=outputs)
    return found


def with_likeliest_tensors(
    kernels: Sequence[Kernel], model: Path, given_names: Set[str], sizes: Mapping[str, int]
) -> list[Kernel]:
    """The kernels of another session, with the tensors of whichever optimized graph has the most of them.

    A profile doesn't say how far the model was optimized, nor whether its open dimensions were fixed at `sizes`.
    """

    def missing(candidate: Sequence[Kernel]) -> int:
        return sum(not kernel.outputs and _is_sought(kernel) for kernel in candidate)

    best = list(kernels)
    attempts: list[tuple[Fuser, Mapping[str, int]]] = [("all", {}), ("extended", {}), ("basic", {})]
    if sizes:
        attempts.insert(1, ("all", sizes))
    for level, fixed in attempts:
        # Loading the weights is the costly part, and kernels that keep their nodes' names can do without it.
        if all(kernel.outputs or kernel.name in given_names for kernel in best if _is_sought(kernel)):
            break
        best = min(best, with_tensors(kernels, _optimized_on_cpu(model, level, fixed), given_names), key=missing)
    return best


def _is_sought(kernel: Kernel) -> bool:
    """Whether an optimized graph for the CPU could have it."""
    return bool(kernel.op) and not (kernel.is_compiled or kernel.op in COPIES)


def _optimized_on_cpu(model: Path, level: Fuser, sizes: Mapping[str, int]) -> Sequence[onnx.NodeProto]:
    def adjust(folder: Path, options: Any) -> None:
        save_optimized(folder, options)
        never_prepack(options)
        for name, size in sizes.items():
            options.add_free_dimension_override_by_name(name, size)

    with tempfile.TemporaryDirectory(prefix="partita-import-") as scratch:
        try:
            open_stock_session(model, {}, level, partial(adjust, Path(scratch)))
        except Exception:
            # The model may have operators that only the profiled device runs. The kernels' names are then all there is.
            return []
        return saved_nodes(Path(scratch))
