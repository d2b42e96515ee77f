"""Compiles a bundle's pieces into EPContext models, which a provider loads without compiling them again."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from partita.basics.errors import InputError
from partita.basics.progress import Progress
from partita.bundles.bundle import Bundle, sha256_of
from partita.bundles.problem_file import problem_file_of
from partita.execution.context_nodes import check_contained, context_files
from partita.execution.declined_nodes import Declined, check_strict
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.piece_settings import piece_settings
from partita.execution.run_settings import compiled_for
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
                subgraphs[number] = subgraph.model_copy(update={"data_files": _moved(target, folder)})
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
