"""Compiles a bundle's pieces into EPContext models, which a provider loads without compiling them again."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import onnx

from partita.basics.errors import InputError, RunError
from partita.basics.progress import Progress
from partita.bundles.bundle import Bundle, sha256_of
from partita.bundles.problem_file import problem_file_of
from partita.execution.context_nodes import check_contained, context_files
from partita.execution.declined_nodes import Declined, check_strict
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.piece_settings import PieceSettings, piece_settings
from partita.execution.run_settings import compiled_for
from partita.execution.shared_binaries import sharing_groups, unfinished_binary
from partita.modelgraph.model import Target
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.modelgraph.onnx_model.piece_builder import set_ir_version
from partita.modelgraph.onnx_model.protos import all_nodes
from partita.planning.instance_options import with_provider_options
from partita.planning.plan import CompiledFor, Plan, PlannedSubgraph, joined_variants
from partita.runtime.providers import is_simulated
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import rest_file, share_binary, write_compiled

_NOT_LOADED = (
    "The variants share their weights in one binary, which only the chip can load, so it was not tried here. "
    "To run it on QNN's simulator, compile with --separate-weights."
)


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    subgraphs: list[int]
    """The numbers of those that were compiled."""
    declined: list[Declined]
    warnings: list[str]


def compile_pieces(
    bundle: Bundle,
    runtimes: Mapping[str, Runtime],
    custom_ops: Sequence[Path],
    folder: Path,
    progress: Progress,
    separate_weights: bool = False,
) -> Compiled:
    """Writes all but `plan.json` into `folder`. With `separate_weights`, no two pieces share a binary."""
    plan = bundle.plan
    if any(instance.compiled for instance in plan.instances):
        message = "This bundle is compiled already. Give the one that `partita partition` wrote."
        raise InputError("already-compiled", message, "bundle")
    subgraphs, settings = list(plan.all_subgraphs), piece_settings(plan)
    groups = [[number] for number in range(len(subgraphs))] if separate_weights else sharing_groups(plan, runtimes)
    compiled: list[int] = []
    declined: list[Declined] = []
    sharing: set[str] = set()
    for done, group in enumerate(groups):
        progress("compiling", done / len(groups))
        runtime = runtimes[subgraphs[group[0]].device]
        if runtime.is_cpu:
            continue
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            targets = {number: Path(scratch, str(subgraphs[number].file)) for number in group}
            declined += _compile_group(bundle, targets, runtime, settings, custom_ops)
            data_files = _moved(targets, bundle.folder, folder)
        for number, names in data_files.items():
            compiled.append(number)
            subgraphs[number] = subgraphs[number].model_copy(update={"data_files": names})
            if len(group) > 1:
                sharing.add(subgraphs[number].device)
            if len(group) == 1 or not is_simulated(runtime):
                _check_loads(number, subgraphs[number], folder, runtime, settings[number], custom_ops)
    check_strict(declined)
    devices = {subgraphs[number].device for number in compiled}
    if not devices:
        message = "No provider compiled any piece. Only some do, such as qnn, tensorrt and openvino: run it as it is."
        raise InputError("nothing-to-compile", message, "bundle")
    left = iter(subgraphs)
    chips = {
        name: compiled_for(runtimes[name]).model_copy(update={"shares_weights": name in sharing}) for name in devices
    }
    plans = [
        _completed(each, list(islice(left, len(each.plan.subgraphs))), chips, folder)
        for each in bundle.by_variant().values()
    ]
    warnings = [_NOT_LOADED] if any(is_simulated(runtimes[name]) for name in sharing) else []
    return Compiled(joined_variants(plans), sorted(compiled), declined, warnings)


def _compile_group(
    bundle: Bundle,
    targets: Mapping[int, Path],
    runtime: Runtime,
    settings: Sequence[PieceSettings],
    custom_ops: Sequence[Path],
) -> list[Declined]:
    """Compiles the pieces that share a binary, each to its target, and gives the nodes that the provider declined."""
    subgraphs, last, is_shared = bundle.plan.all_subgraphs, max(targets), len(targets) > 1

    def adjust(number: int, options: Any) -> None:
        write_compiled(targets[number], options)
        if is_shared:
            share_binary(number == last, options)

    declined = []
    with unfinished_binary(targets[last], runtime) if is_shared else nullcontext():
        for number in targets:
            write = partial(adjust, number)
            piece = LoadedPiece(
                number, subgraphs[number], bundle.folder, runtime, settings[number], custom_ops, adjust=write
            )
            declined += piece.declined
            del piece
    return declined


def _keep_versions(compiled: Path, source: Path) -> None:
    """Gives a compiled piece its source's IR version, and only the opsets that it uses.

    onnxruntime writes the newest IR version and every opset that it knows, which an older runtime refuses.
    """
    model = onnx.load(compiled, load_external_data=False)
    set_ir_version(model, Target(max_ir_version=load(source, follow_links=True)[0].ir_version))
    used = {"", *(node.domain for node in all_nodes(model))}
    opsets = sorted((opset for opset in model.opset_import if opset.domain in used), key=lambda opset: opset.domain)
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    compiled.write_bytes(model.SerializeToString(deterministic=True))


def _check_loads(
    number: int,
    subgraph: PlannedSubgraph,
    folder: Path,
    runtime: Runtime,
    settings: PieceSettings,
    custom_ops: Sequence[Path],
) -> None:
    try:
        LoadedPiece(number, subgraph, folder, runtime, settings, custom_ops)
    except RunError as error:
        message = f"The provider can't load what it compiled. {error} Run the bundle without compiling it."
        raise RunError(error.code, message, "bundle") from None


def _moved(targets: Mapping[int, Path], source: Path, folder: Path) -> dict[int, list[str]]:
    """Moves the pieces that were compiled into `folder`, with the files beside them. Gives each one's data files."""
    compiled = {number: path for number, path in targets.items() if path.exists() and context_files(path) is not None}
    data_files = {}
    for number, piece in compiled.items():
        _keep_versions(piece, source / piece.name)
        others = [path for path in targets.values() if path != piece]
        foreign = {piece.name, *(path.name for path in others), *map(rest_file, others)}
        beside = [path.name for path in piece.parent.iterdir() if path.stat().st_size]
        data_files[number] = sorted(set(beside) - foreign)
        check_contained(piece, data_files[number])
    for number, piece in compiled.items():
        for name in (piece.name, *data_files[number]):
            if piece.with_name(name).exists():
                piece.with_name(name).rename(folder / name)
    return data_files


def _completed(
    bundle: Bundle, subgraphs: list[PlannedSubgraph], compiled: Mapping[str, CompiledFor], folder: Path
) -> Plan:
    """One variant's plan with the compiled `subgraphs`. The files that it still needs are copied into `folder`."""
    data_files = sorted({name for subgraph in subgraphs for name in subgraph.data_files})
    names = [
        *(str(each.file) for each in subgraphs),
        *data_files,
        *{problem_file_of(bundle.plan)} & bundle.plan.sha256.keys(),
    ]
    for name in names:
        if not (folder / name).exists():
            shutil.copyfile(bundle.folder / name, folder / name)
    instances = []
    for instance in bundle.plan.instances:
        if instance.name in compiled:
            target = compiled[instance.name]
            # --provider-option may have chosen the chip, and need not be given again.
            runtime = instance.runtime.model_copy(update={"options": instance.runtime.options | target.chip})
            instance = instance.model_copy(update={"compiled": target, "runtime": runtime})
        instances.append(instance)
    instances = with_provider_options(instances)
    digests = {name: sha256_of(folder / name) for name in sorted(names)}
    changes = {"subgraphs": subgraphs, "instances": instances, "data_files": data_files, "sha256": digests}
    return bundle.plan.model_copy(update=changes)
