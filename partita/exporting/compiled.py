"""Compiles the pieces that an export needs as EPContext nodes, and gives their binaries the export's name."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto

from partita.basics.errors import InputError
from partita.basics.progress import Progress
from partita.bundles.bundle import Bundle
from partita.execution.compiler import compile_pieces
from partita.execution.context_nodes import CONTEXT_OP, check_contained, context_files
from partita.execution.shared_binaries import sharing_groups
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.modelgraph.onnx_model.protos import nested_nodes
from partita.planning.plan import Plan
from partita.runtime.providers import is_simulated
from partita.runtime.runtime_settings import Runtime

_SEPARATE = (
    "Each variant has its own copy of the NPU's weights, since QNN's simulator can't load and check a shared one. "
    "An export on a machine with the chip holds them once."
)


def compiled_bundle(
    bundle: Bundle, runtimes: Mapping[str, Runtime], custom_ops: Sequence[Path], folder: Path, progress: Progress
) -> tuple[Bundle, list[str]]:
    """The bundle with each piece compiled that can be, and any warnings. A new one is written into `folder`."""
    plan = bundle.plan
    if any(each.compiled for each in plan.instances) or all(each.is_cpu for each in runtimes.values()):
        return bundle, []
    sharing = [
        runtimes[plan.all_subgraphs[first].device] for first, *others in sharing_groups(plan, runtimes) if others
    ]
    separate = any(is_simulated(each) for each in sharing)
    try:
        compiled = compile_pieces(bundle, runtimes, custom_ops, folder, progress, separate)
    except InputError as error:
        if error.code != "nothing-to-compile":
            raise
        return bundle, []
    return Bundle(folder, compiled.plan), [_SEPARATE] if separate else []


def copy_binaries(source: Path, plan: Plan, model: ModelProto, folder: Path, prefix: str) -> list[str]:
    """Copies the binaries of one variant's pieces into `folder`, makes `model` name the copies, and lists them."""
    copies: dict[str, str] = {}
    for subgraph in plan.subgraphs:
        piece = source / str(subgraph.file)
        if (named := context_files(piece)) is None:
            continue
        check_contained(piece, subgraph.data_files)
        # A binary may name further files itself, so those keep their names.
        weights = load(piece, follow_links=True)[1].data_files
        copies |= {
            name: prefix + name if name in named else name for name in subgraph.data_files if name not in weights
        }
    for name, copy in copies.items():
        if not (folder / copy).exists():
            shutil.copyfile(source / name, folder / copy)
    encoded = {name.encode(): copy.encode() for name, copy in copies.items()}
    for node in nested_nodes(model.graph.node):
        for attribute in node.attribute if node.op_type == CONTEXT_OP else ():
            if attribute.s in encoded:
                attribute.s = encoded[attribute.s]
    return list(copies.values())
