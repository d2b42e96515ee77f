"""Compares the logits of a written pipeline with the bundle's, on onnxruntime and on onnxruntime-genai."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from partita.basics.errors import InputError, RunError, quoted
from partita.bundles.bundle import Bundle
from partita.execution.declined_nodes import Declined
from partita.execution.engine import EngineOptions
from partita.execution.executor import Executor
from partita.execution.verification.criteria import Criteria, UserCriteria, criteria_for
from partita.exporting.app_session import PIECES_ADVICE
from partita.exporting.genai import adapters
from partita.exporting.genai.config import CONFIG_FILE, GenaiConfig
from partita.exporting.genai.decoder import Decoder
from partita.exporting.genai.model_dir import Settings
from partita.exporting.genai.pipeline import Sizes, prompt_chunk
from partita.exporting.genai.replay import Pipeline
from partita.feeds.given_samples import GivenFeed
from partita.planning.plan import Plan
from partita.runtime.providers import find_provider
from partita.runtime.reference import SessionError
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import path_text
from partita.runtime.values import Array, numpy_dtype

Steps = list[list[int]]
"""The new tokens of each step of one sequence."""

_NOT_INSTALLED = (
    "onnxruntime-genai is not installed, so the pipeline was checked only on onnxruntime, and the tokenizer not at "
    "all. To check both, run `pip install onnxruntime-genai`, and export again."
)
# It is far beyond what loading and a few steps take, also on a simulator.
_TIMEOUT_S = 3600
_MOST_QUOTED = 600


@dataclass(frozen=True)
class Wanted:
    """What the bundle gave."""

    sequences: list[Steps]
    logits: list[Array]
    """The last token's, for each step of each sequence."""
    criteria: Criteria
    declined: list[Declined]


def choose_sequences(
    plan: Plan, decoder: Decoder, settings: Settings, context_length: int, samples: Sequence[GivenFeed]
) -> list[Steps]:
    """Each sample's tokens, or made-up ones over a chunk long. Then come single tokens, and a second prompt."""
    first = 2 + (prompt_chunk(plan, plan.cache) if plan.cache else 3)
    counts = [min(first, max(1, context_length - 4)), 1, 1, 2]
    # With a growing cache, genai takes pad tokens at the end of a step for padding.
    usual = np.setdiff1d(np.arange(settings.vocab_size), [settings.pad_token])
    tokens = np.random.default_rng(0).choice(usual, sum(counts))
    prompt, *later = (each.tolist() for each in np.split(tokens, np.cumsum(counts)[:-1]))
    given = [each.feed[decoder.tokens.name][0, :context_length].tolist() for each in samples]
    for row in given:
        while row and row[-1] == settings.pad_token:
            row.pop()
    prompts = [*filter(None, given)] or [prompt]
    return [list(_fitting([each, *later], context_length)) for each in prompts]


def _fitting(steps: Steps, room: int) -> Iterator[list[int]]:
    for tokens in steps:
        room -= len(tokens)
        if room >= 0:
            yield tokens


def run_bundle(
    bundle: Bundle, options: EngineOptions, decoder: Decoder, sizes: Sizes, sequences: list[Steps]
) -> Wanted:
    logits = []
    with Executor(bundle, options) as executor:
        for steps in sequences:
            with executor.sequence(None if bundle.plan.cache else _empty_cache(decoder, sizes)) as sequence:
                logits += [sequence.run(feed)[decoder.logits.name][0, -1].copy() for feed in _feeds(decoder, steps)]
        declined = executor.declined
    if not all(np.isfinite(each).any() and np.any(each != each[0]) for each in logits):
        message = (
            "The bundle's logits are all alike or not finite, so the export can't be checked. Run `partita verify`."
        )
        raise InputError("not-exportable", message, "bundle")
    return Wanted(sequences, logits, criteria_for(bundle.plan, options.runtimes, UserCriteria()), declined)


def _empty_cache(decoder: Decoder, sizes: Sizes) -> dict[str, Array]:
    shape = (1, sizes.heads or 0, 0, sizes.head_size or 0)
    return {each.name: np.zeros(shape, numpy_dtype(str(each.dtype))) for each in decoder.cache}


def _feeds(decoder: Decoder, steps: Steps) -> Iterator[dict[str, Array]]:
    """The original model's inputs for each step, but for the cache."""
    total = 0
    for tokens in steps:
        seen, total = total, total + len(tokens)
        rows = [(decoder.tokens, tokens), (decoder.mask, [1] * total), (decoder.positions, range(seen, total))]
        yield {tensor.name: np.array([row], tensor.dtype) for tensor, row in rows if tensor}


def check_on_onnxruntime(folder: Path, plan: Plan, decoder: Decoder, sizes: Sizes, wanted: Wanted) -> None:
    """Raises unless the stages, as the written file has them, load where planned and give the bundle's logits."""
    config = GenaiConfig.model_validate_json((folder / CONFIG_FILE).read_bytes()).model.decoder
    try:
        pipeline = Pipeline(folder, config)
        if plan.cache:
            got = [each for steps in wanted.sequences for each in _with_fixed_cache(pipeline, steps)]
        else:
            empty = _empty_cache(decoder, sizes)
            got = [each for steps in wanted.sequences for each in _with_growing(pipeline, plan, decoder, empty, steps)]
    except SessionError as error:
        raise RunError(
            "export-failed", f"onnxruntime can't run the pipeline: {error} {PIECES_ADVICE}", "bundle"
        ) from None
    _compare("onnxruntime", decoder, got, wanted)


def _with_fixed_cache(pipeline: Pipeline, steps: Steps) -> Iterator[Array]:
    kept: dict[str, Any] = {}
    total, logits = 0, adapters.OUTPUTS["logits"]
    for tokens in steps:
        total += len(tokens)
        rows = {"input_ids": tokens, "attention_mask": [1] * total}
        feed = {adapters.INPUTS[name]: np.array([row], np.int64) for name, row in rows.items()}
        yield pipeline.step(feed, len(tokens), {logits}, kept)[logits][0, -1]


def _with_growing(
    pipeline: Pipeline, plan: Plan, decoder: Decoder, cache: Mapping[str, Array], steps: Steps
) -> Iterator[Array]:
    managed = {decoder.logits.name, *(str(each.output) for each in plan.state)}
    for tokens, feed in zip(steps, _feeds(decoder, steps), strict=True):
        outputs = pipeline.step({**feed, **cache}, len(tokens), managed, {})
        cache = {each.input: outputs[str(each.output)] for each in plan.state}
        yield outputs[decoder.logits.name][0, -1]


def check_on_genai(folder: Path, runtimes: Mapping[str, Runtime], decoder: Decoder, wanted: Wanted) -> list[str]:
    """Raises unless genai gives the bundle's logits. Returns warnings about what it couldn't do.

    It runs in a process of its own, since it loads a second copy of onnxruntime and of each plug-in.
    """
    if not find_spec("onnxruntime_genai"):
        return [_NOT_INSTALLED]
    providers = [find_provider(runtime.provider) for runtime in runtimes.values()]
    out = folder.with_name("logits.npz")
    job = {
        "folder": path_text(folder),
        "plug_ins": {each.name: each.package.get_library_path() for each in providers if each.package},
        "sequences": wanted.sequences,
        "out": str(out),
    }
    if fault := _stock_run(job):
        said = quoted(fault.replace(f"{folder}{os.sep}", ""), _MOST_QUOTED)
        message = (
            f"onnxruntime-genai can't run the pipeline: {said}. Upgrade it, if it is before 0.13.1. {PIECES_ADVICE}"
        )
        raise RunError("export-failed", message, "bundle")
    with np.load(out) as results:
        _compare("onnxruntime-genai", decoder, list(results["logits"]), wanted)
        if fault := str(results["tokenizer_fault"]):
            said = quoted(fault.replace(f"{folder}{os.sep}", ""), _MOST_QUOTED)
            return [f"onnxruntime-genai can't use the tokenizer, so the app needs one of its own. It says {said}."]
    return []


def _stock_run(job: Mapping[str, Any]) -> str | None:
    """Runs the job in a process of its own, and returns the error if it fails."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("stock_run.py")],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            input=json.dumps(job).encode(),
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_TIMEOUT_S:,} s"
    error = done.stderr.decode(errors="replace").rpartition("Error: ")[2].strip()[-_MOST_QUOTED:]
    return (error or f"exit status {done.returncode}") if done.returncode else None


def _compare(runner: str, decoder: Decoder, got: Sequence[Array], wanted: Wanted) -> None:
    for own, bundles in zip(got, wanted.logits, strict=True):
        difference = wanted.criteria.compare(decoder.logits.name, own.astype(bundles.dtype), bundles)
        if not difference.passed:
            message = f"On {runner}, the pipeline's logits are not the bundle's: {difference}. {PIECES_ADVICE}"
            raise RunError("export-differs", message, "bundle")
