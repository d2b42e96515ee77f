"""Compiles a bundle's pieces into EPContext models, which a provider loads without compiling them again."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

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
from partita.modelgraph.model import Target
from partita.modelgraph.onnx_model.files.model_parser import load
from partita.modelgraph.onnx_model.piece_builder import set_ir_version
from partita.modelgraph.onnx_model.protos import nested_nodes
from partita.planning.plan import Plan, PlannedSubgraph, joined_variants
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import write_compiled


def compile_pieces(
    bundle: Bundle, runtimes: Mapping[str, Runtime], custom_ops: Sequence[Path], folder: Path, progress: Progress
) -> tuple[Plan, list[int], list[Declined]]:
    """Writes all but `plan.json` into `folder`. Gives the plan, the compiled subgraphs and the declined nodes."""
    plan = bundle.plan
    if any(instance.compiled for instance in plan.instances):
        message = "This bundle is compiled already. Give the one that `partita partition` wrote."
        raise InputError("already-compiled", message, "bundle")
    subgraphs, compiled, declined = list(plan.all_subgraphs), [], []
    for number, (subgraph, settings) in enumerate(zip(plan.all_subgraphs, piece_settings(plan), strict=True)):
        progress("compiling", number / len(subgraphs))
        runtime = runtimes[subgraph.device]
        if runtime.is_cpu:
            continue
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            target = Path(scratch, str(subgraph.file))
            write = partial(write_compiled, target)
            loaded = LoadedPiece(number, subgraph, bundle.folder, runtime, settings, custom_ops, adjust=write)
            declined += loaded.declined
            del loaded
            if target.exists() and context_files(target) is not None:
                compiled.append(number)
                _keep_versions(target, bundle.folder / target.name)
                subgraphs[number] = subgraph.model_copy(update={"data_files": _moved(target, folder)})
        if number in compiled:
            _check_loads(number, subgraphs[number], folder, runtime, settings, custom_ops)
    check_strict(declined)
    devices = {subgraphs[number].device for number in compiled}
    if not devices:
        message = "No provider compiled any piece. Only some do, such as qnn, tensorrt and openvino: run it as it is."
        raise InputError("nothing-to-compile", message, "bundle")
    left, targets = iter(subgraphs), {name: runtimes[name] for name in devices}
    plans = [
        _completed(each, list(islice(left, len(each.plan.subgraphs))), targets, folder)
        for each in bundle.by_variant().values()
    ]
    return joined_variants(plans), compiled, declined


def _keep_versions(compiled: Path, source: Path) -> None:
    """Gives a compiled piece its source's IR version, and only the opsets that it uses.

    onnxruntime writes the newest IR version and every opset that it knows, which an older runtime refuses.
    """
    model = onnx.load(compiled, load_external_data=False)
    set_ir_version(model, Target(max_ir_version=load(source, follow_links=True)[0].ir_version))
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    used = {"", *(node.domain for node in nested_nodes(nodes))}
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


def _moved(piece: Path, folder: Path) -> list[str]:
    """Moves a compiled piece with the files beside it, and gives their names."""
    data_files = sorted(path.name for path in piece.parent.iterdir() if path != piece and path.stat().st_size)
    check_contained(piece, data_files)
    for name in (piece.name, *data_files):
        piece.with_name(name).rename(folder / name)
    return data_files


def _completed(bundle: Bundle, subgraphs: list[PlannedSubgraph], compiled: Mapping[str, Runtime], folder: Path) -> Plan:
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
            target = compiled_for(compiled[instance.name])
            # --provider-option may have chosen the chip, and need not be given again.
            runtime = instance.runtime.model_copy(update={"options": instance.runtime.options | target.chip})
            instance = instance.model_copy(update={"compiled": target, "runtime": runtime})
        instances.append(instance)
    digests = {name: sha256_of(folder / name) for name in sorted(names)}
    changes = {"subgraphs": subgraphs, "instances": instances, "data_files": data_files, "sha256": digests}
    return bundle.plan.model_copy(update=changes)
