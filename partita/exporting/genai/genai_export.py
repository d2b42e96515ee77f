"""Writes a decoder's bundle as a folder for onnxruntime-genai, and checks what it wrote."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from partita.basics.errors import InputError, listed, quoted
from partita.basics.progress import Progress
from partita.bundles.bundle import Bundle, sha256_of
from partita.execution.engine import EngineOptions
from partita.execution.run_settings import check_compiled
from partita.exporting.compiled import compiled_bundle, copy_binaries
from partita.exporting.genai import pipeline
from partita.exporting.genai.check import check_on_genai, check_on_onnxruntime, choose_sequences, run_bundle
from partita.exporting.genai.config import CONFIG_FILE
from partita.exporting.genai.decoder import find_decoder, growing_cache
from partita.exporting.genai.model_dir import read_model_dir
from partita.exporting.genai.session_options import check_stage_providers
from partita.exporting.pieces import PieceReader
from partita.exporting.providers import declined_warnings, device_warnings
from partita.exporting.staging import staged_export
from partita.exporting.versions import least_version
from partita.feeds.given_samples import GivenFeed
from partita.modelgraph.onnx_model.files.piece_files import write_models
from partita.planning.plan import Plan
from partita.runtime.providers import find_provider
from partita.runtime.runtime_settings import Runtime, device_memory
from partita.runtime.sessions import ort

# It lists the files that a later export may replace. genai's own file can't, since genai refuses unknown fields.
_LISTING = "partita_export.json"


@dataclass(frozen=True)
class ExportedFolder:
    files: list[str]
    providers: dict[str, str]
    """By instance."""
    min_onnxruntime: str
    warnings: list[str]


def export_genai(
    bundle: Bundle, model_dir: Path, out: Path, options: EngineOptions, samples: Sequence[GivenFeed], progress: Progress
) -> ExportedFolder:
    """Writes the stages, `genai_config.json` and the tokenizer into `out`, or raises an error and writes nothing."""
    plan, runtimes = bundle.plan, options.runtimes
    _check_arguments(out, options)
    decoder = find_decoder(plan)
    growing = None if plan.cache else growing_cache(plan, decoder)
    source = read_model_dir(model_dir, decoder)
    settings = source.settings
    sizes = pipeline.sizes_of(plan, decoder, growing, settings)
    check_stage_providers(runtimes)
    check_compiled(plan.instances, runtimes)
    warnings = [*device_warnings(bundle, runtimes), *_state_warnings(plan, runtimes)]
    providers = {name: find_provider(runtime.provider).name for name, runtime in runtimes.items()}

    with staged_export(out, out / _LISTING, [CONFIG_FILE]) as folder:
        progress("running the pieces", None)
        sequences = choose_sequences(plan, decoder, settings, sizes.context_length, samples)
        wanted = run_bundle(bundle, options, decoder, sizes, sequences)
        warnings += declined_warnings(plan, wanted.declined, runtimes)

        scratch = folder.with_name("compiled")
        scratch.mkdir()
        compiled, notes = compiled_bundle(bundle, runtimes, [], scratch, progress)
        reader, models = _read_pieces(compiled, providers, folder)
        stages = pipeline.piece_stages(compiled.plan, models, runtimes, {each.subgraph for each in wanted.declined})
        if plan.cache:
            stages = pipeline.with_fixed_cache(plan, plan.cache, decoder, stages, settings.vocab_size)
        else:
            stages = pipeline.with_growing_cache(plan, decoder, stages)
        models = {each.stage.filename: each.model for each in stages}
        has_providers = not all(runtime.is_cpu for runtime in runtimes.values())
        version = max(least_version(model, has_providers, ort.__version__) for model in models.values())

        digests = write_models(models, reader.store, reader.store.chunks, folder, progress).sha256
        config = pipeline.genai_config(plan, decoder, growing, settings, sizes, stages)
        (folder / CONFIG_FILE).write_bytes(config.to_json())
        for name, text in source.tokenizer_files.items():
            (folder / name).write_bytes(text.encode())
        files = _write_listing(folder, plan, digests)

        progress("checking the outputs", 0.0)
        check_on_onnxruntime(folder, plan, decoder, sizes, wanted)
        progress("checking the outputs", 0.5)
        warnings += [*notes, *check_on_genai(folder, runtimes, decoder, wanted)]
    return ExportedFolder(files, providers, ".".join(map(str, version)), warnings)


def _check_arguments(out: Path, options: EngineOptions) -> None:
    if out.suffix in (".onnx", ".zip") or out.is_file():
        raise InputError("bad-out", f"--format genai writes a folder, and {quoted(str(out))} names a file.", "out")
    if options.custom_ops:
        message = (
            "--format genai can't take --custom-ops, since onnxruntime-genai would need their library in the folder. "
            "Leave --format out, to export one ONNX file."
        )
        raise InputError("bad-option", message, "custom_ops")


def _state_warnings(plan: Plan, runtimes: Mapping[str, Runtime]) -> list[str]:
    devices = {each.device for each in plan.state if each.device and device_memory(runtimes[each.device].provider)}
    message = (
        f"The plan keeps the cache on {listed(sorted(devices))}, but a pipeline keeps it in the host's memory. "
        "It is copied there and back for each token."
    )
    return [message] if devices else []


def _read_pieces(
    bundle: Bundle, providers: Mapping[str, str], folder: Path
) -> tuple[PieceReader, dict[str, ModelProto]]:
    """Each piece by its file's name, with its weights left on disk. Compiled binaries are copied into `folder`."""
    reader = PieceReader(bundle.folder / str(bundle.plan.subgraphs[0].file))
    models: dict[str, ModelProto] = {}
    for variant in bundle.plan.by_variant().values():
        models |= {str(each.file): reader.read(each, providers[each.device]).model for each in variant.subgraphs}
        # They keep their names, so no model needs an edit.
        copy_binaries(bundle.folder, variant, ModelProto(), folder, "")
    return reader, models


def _write_listing(folder: Path, plan: Plan, known_digests: Mapping[str, str]) -> list[str]:
    """Writes the digest of each file in the folder, and returns the files' names."""
    digests = {path.name: known_digests.get(path.name) or sha256_of(path) for path in sorted(folder.iterdir())}
    (folder / _LISTING).write_bytes(json.dumps({"plan": plan.id, "sha256": digests}, indent=1).encode() + b"\n")
    return list(digests)
