"""Writes a bundle as one ONNX model for each variant, with the session file, and checks what it wrote."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from onnx import ModelProto

from partita.accuracy.group_testing import needed_items
from partita.basics.errors import InputError, RunError, listed, quoted
from partita.basics.progress import Progress
from partita.bundles.bundle import Bundle, sha256_of
from partita.bundles.plan_file import is_plain_name
from partita.execution.engine import EngineOptions
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.piece_settings import piece_settings
from partita.execution.run_settings import check_compiled, instance_named
from partita.exporting.annotations import BASIC_OPTIMIZERS
from partita.exporting.app_session import PIECES_ADVICE, LoadError
from partita.exporting.bundle_outputs import BundleOutputs, run_bundle
from partita.exporting.compiled import compiled_bundle, copy_binaries
from partita.exporting.joiner import JoinedModel, join_pieces
from partita.exporting.output_check import check_outputs
from partita.exporting.pieces import PieceReader, in_one_opset
from partita.exporting.placement import PlannedModel, misplaced, origin_of
from partita.exporting.providers import check_providers, declined_warnings
from partita.exporting.session_file import SessionFile, SessionModel
from partita.exporting.session_settings import SessionSettings
from partita.exporting.staging import session_name, staged_export
from partita.feeds.given_samples import GivenFeed
from partita.modelgraph.onnx_model.files.piece_files import write_models
from partita.planning.plan import Plan
from partita.runtime.assignments import nodes_by_provider
from partita.runtime.providers import find_provider
from partita.runtime.runtime_settings import Runtime

_MOST_NAMED = 3


@dataclass(frozen=True)
class Exported:
    session: SessionFile
    providers: dict[str, str]
    """By instance."""
    warnings: list[str]


def export_onnx(
    bundle: Bundle, out: Path, options: EngineOptions, samples: Sequence[GivenFeed], progress: Progress
) -> Exported:
    """Writes the models and the session file beside `out`, or raises an error and writes nothing."""
    plan, runtimes, custom_ops = bundle.plan, options.runtimes, [Path(each) for each in options.custom_ops]
    warnings = check_providers(bundle, runtimes)
    providers = {name: find_provider(runtime.provider).name for name, runtime in runtimes.items()}
    check_compiled(plan.instances, runtimes)
    names = _model_names(plan, out)
    with staged_export(out, out.with_name(session_name(out)), names) as folder:
        scratch = folder.with_name("compiled")
        scratch.mkdir()
        compiled, notes = compiled_bundle(bundle, runtimes, custom_ops, scratch, progress)
        settings, models = _write_models(compiled, runtimes, providers, folder, out, progress)
        progress("running the pieces", None)
        wanted = _run_bundle(bundle, options, models, samples)
        declined = [each for outputs in wanted for each in outputs.declined]
        warnings += [*notes, *declined_warnings(plan, declined, runtimes)]
        warnings += [warning for each in wanted for warning in each.warnings]
        models = [
            replace(model, declined=frozenset(each.node for each in declined), added=added)
            for model, added in zip(models, _added_nodes(compiled, runtimes, custom_ops), strict=True)
        ]
        progress("choosing the optimizers", None)
        session_file = folder / session_name(out)
        for attempt in _with_cuts_kept(settings, models, custom_ops).safer_in_turn():
            session_file.write_bytes(attempt.session_file().to_json())
            try:
                session = _check(session_file, models, wanted, custom_ops, progress)
                break
            except LoadError as error:
                failure = error
        else:
            raise failure
    if (level := session.graph_optimization_level) != "all":
        warnings.append(
            f"The app must set graph_optimization_level to {quoted(level)}, the only level that was checked."
        )
    return Exported(session, providers, list(dict.fromkeys(warnings)))


def _model_names(plan: Plan, out: Path) -> list[str]:
    names = [f"{out.stem}.{each.name}{out.suffix}" for each in plan.variants] or [out.name]
    # The longest name is that of a binary.
    if not all(is_plain_name(f"{name}.variant_00_subgraph_0000_provider.bin") for name in names):
        raise InputError(
            "bad-out", f"{quoted(out.name)} is too long, or not a name on every system. Give another --out.", "out"
        )
    if len({name.casefold() for name in names}) < len(names):
        message = f"{listed(names)} would be one file on Windows. Give the variants other names, and partition again."
        raise InputError("not-exportable", message, "bundle")
    return names


def _write_models(
    bundle: Bundle,
    runtimes: Mapping[str, Runtime],
    providers: Mapping[str, str],
    folder: Path,
    out: Path,
    progress: Progress,
) -> tuple[SessionSettings, list[PlannedModel]]:
    progress("joining", None)
    plan, prefix = bundle.plan, f"{out.stem}."
    reader = PieceReader(bundle.folder / str(plan.subgraphs[0].file))
    variants = dict(zip(_model_names(plan, out), plan.by_variant().values(), strict=True))
    joined: dict[str, JoinedModel] = {}
    binaries = {}
    for name, variant in variants.items():
        pieces = [reader.read(each, providers[each.device]) for each in variant.subgraphs]
        joined[name] = join_pieces(variant, in_one_opset(pieces, reader.store), reader.store)
        binaries[name] = copy_binaries(bundle.folder, variant, joined[name].model, folder, prefix)
    settings = SessionSettings.for_models(plan, runtimes, list(joined.values()))
    protos: dict[str, ModelProto] = {name: each.model for name, each in joined.items()}
    written = write_models(protos, reader.store, reader.store.chunks, folder, progress, prefix)
    listed_models = [
        SessionModel(
            file=name,
            variant=each.variant.name,
            dims=each.variant.dims,
            data_files=sorted([*written.data_files[name], *binaries[name]]),
        )
        for name, each in variants.items()
    ]
    digests = {name: sha256_of(folder / name) for names in binaries.values() for name in names} | {**written.sha256}
    models = [PlannedModel(folder / name, each.providers, each.cuts) for name, each in joined.items()]
    return settings.with_files(listed_models, dict(sorted(digests.items()))), models


def _run_bundle(
    bundle: Bundle, options: EngineOptions, models: Sequence[PlannedModel], samples: Sequence[GivenFeed]
) -> list[BundleOutputs]:
    """The outputs of each variant. The variants of a fixed cache run together, as one decoder."""
    if bundle.plan.cache:
        return [run_bundle(bundle, options, models[0].path, [each.feed for each in samples])]
    return [
        run_bundle(variant, options, model.path, [each.feed for each in samples if number in each.variants])
        for number, (variant, model) in enumerate(zip(bundle.by_variant().values(), models, strict=True))
    ]


def _added_nodes(
    bundle: Bundle, runtimes: Mapping[str, Runtime], custom_ops: Sequence[Path]
) -> Iterator[Counter[tuple[str, str]]]:
    """Counts, for each variant, the nodes that onnxruntime adds to a provider's uncompiled pieces as it loads them."""
    for variant in bundle.plan.by_variant().values():
        added = Counter[tuple[str, str]]()
        for number, (subgraph, settings) in enumerate(zip(variant.subgraphs, piece_settings(variant), strict=True)):
            runtime, known = runtimes[subgraph.device], set(subgraph.nodes)
            if not (runtime.is_cpu or instance_named(variant, subgraph.device).compiled):
                session = LoadedPiece(number, subgraph, bundle.folder, runtime, settings, custom_ops).session
                for provider, nodes in nodes_by_provider(session).items():
                    added.update((provider, node.op) for node in nodes if not origin_of(node, known))
        yield added


def _with_cuts_kept(
    settings: SessionSettings, models: Sequence[PlannedModel], custom_ops: Sequence[Path]
) -> SessionSettings:
    """The settings with just those optimizers turned off that would move a node across a cut."""

    @cache
    def keeps_placement(disabled: tuple[str, ...]) -> bool:
        trial = settings.without(disabled).session_file()
        try:
            return not any(misplaced(each, trial, custom_ops) for each in models)
        except LoadError:
            return False

    if not settings.is_annotated or keeps_placement(()):
        return settings
    if not keeps_placement(BASIC_OPTIMIZERS):
        # The check will name the nodes that no optimizer is to blame for.
        return settings.without(BASIC_OPTIMIZERS)
    return settings.without(needed_items(BASIC_OPTIMIZERS, lambda disabled: keeps_placement(tuple(disabled))))


def _check(
    session_file: Path,
    models: Sequence[PlannedModel],
    wanted: Sequence[BundleOutputs],
    custom_ops: Sequence[Path],
    progress: Progress,
) -> SessionFile:
    """Loads the models from the session file alone, and raises unless they run as the bundle does."""
    settings = SessionFile.model_validate_json(session_file.read_bytes())
    progress("checking the placement", None)
    if settings.providers and (faults := [each for model in models for each in misplaced(model, settings, custom_ops)]):
        more = f" There are {len(faults) - _MOST_NAMED:,} more." if len(faults) > _MOST_NAMED else ""
        message = (
            f"One session doesn't keep the plan's placement. {' '.join(faults[:_MOST_NAMED])}{more} "
            f"Pin such nodes to the CPU, and partition again. {PIECES_ADVICE}"
        )
        raise RunError("export-misplaced", message, "bundle")
    files = [session_file.with_name(each.file) for each in settings.models]
    for number, outputs in enumerate(wanted):
        progress("checking the outputs", number / len(wanted))
        check_outputs(outputs, files if settings.cache else [files[number]], settings, custom_ops)
    return settings
