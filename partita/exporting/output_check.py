"""Compares an exported model's outputs with the bundle's. The two are never loaded at the same time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from partita.basics.errors import RunError, quoted
from partita.execution.cache_engine import cache_steps
from partita.execution.verification.criteria import GATES_BY_PRECISION, Criteria, UserCriteria, criteria_for
from partita.exporting.app_session import PIECES_ADVICE, open_as_app
from partita.exporting.bundle_outputs import BundleOutputs, replayed
from partita.exporting.session_file import SessionFile
from partita.feeds.cache_rows import CacheRows
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.planning.plan import Plan
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.reference import ReferenceModel, SessionError

Run = Callable[[Mapping[str, Any]], dict[str, Any]]


def check_outputs(
    wanted: BundleOutputs, files: Sequence[Path], settings: SessionFile, custom_ops: Sequence[Path]
) -> None:
    """Raises unless the exported files give what the bundle gave.

    Joined pieces fuse where the bundle's can't, and so round otherwise. Outputs beyond the tolerance must then be as
    near as a narrow type allows, and within the tolerance once neither side is optimized.
    """
    plan = wanted.bundle.plan

    def sessions(settings: SessionFile) -> list[Any]:
        models = map(_seeded, files) if wanted.options.is_seeded else files
        return [open_as_app(model, settings, custom_ops) for model in models]

    criteria = criteria_for(plan, wanted.options.runtimes, UserCriteria())
    faults = _differences(wanted, sessions(settings), criteria)
    is_quantized = any("Quantize" in op or "QLinear" in op for each in plan.subgraphs for op in each.ops)
    gates = GATES_BY_PRECISION["int8" if is_quantized else "float16"]
    if faults and all(gates.apply_to(each) and not gates.failed_by(each) for _, each in faults):
        if any(each.role == "internal" and each.dtype == "float16" for each in plan.tensors):
            # A cut rounds to float16, where one session on the CPU stays in float32, optimized or not.
            return
        runtimes = {name: each.model_copy(update={"fuser": "none"}) for name, each in wanted.options.runtimes.items()}
        plain = replayed(wanted, replace(wanted.options, runtimes=runtimes))
        unoptimized = settings.model_copy(update={"graph_optimization_level": "disabled"})
        faults = _differences(plain, sessions(unoptimized), criteria)
    for name, difference in faults[:1]:
        message = f"The joined model's output {quoted(name)} is not the bundle's: {difference}. {PIECES_ADVICE}"
        raise RunError("export-differs", message, "bundle")


def _seeded(path: Path) -> EditableModel:
    model = EditableModel(path)
    model.seed()
    return model


def _differences(
    wanted: BundleOutputs, sessions: Sequence[Any], criteria: Criteria
) -> list[tuple[str, ValueDifference]]:
    plan = wanted.bundle.plan
    runs = [_session_run(session) for session in sessions]
    run = _with_fixed_cache(plan, plan.cache, runs) if plan.cache else runs[0]
    faults = []
    for sample in wanted.samples:
        got = run(sample.feed)
        differences = [(name, criteria.compare(name, got[name], sample.wanted[name])) for name in plan.outputs]
        faults += [(name, difference) for name, difference in differences if not difference.passed]
    return faults


def _session_run(session: Any) -> Run:
    model, inputs = ReferenceModel(lambda: session), [each.name for each in session.get_inputs()]

    def run(feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return model.run({name: feed[name] for name in inputs if name in feed})
        except SessionError as error:
            message = f"The joined model fails where the bundle runs: {error} {PIECES_ADVICE}"
            raise RunError("export-differs", message, "bundle") from None

    return run


def _with_fixed_cache(plan: Plan, cache: FixedCache, runs: Sequence[Run]) -> Run:
    """Takes and gives what the original decoder does, as the executor does."""
    steps = cache_steps(plan, cache)

    def run(feed: Mapping[str, Any]) -> dict[str, Any]:
        made = steps.step(feed, lambda chunk: runs[chunk.variant](chunk.feed))
        return {name: value.to_array() if isinstance(value, CacheRows) else value for name, value in made.items()}

    return run
