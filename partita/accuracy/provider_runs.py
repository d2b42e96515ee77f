"""Runs a plan's pieces on the providers that are asked, which have the last word on its accuracy."""

import math
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from partita.accuracy.diagnosis.diagnose import diagnose
from partita.accuracy.diagnosis.piece import Piece, ProviderDevice, Values, inputs_of, run_on
from partita.accuracy.emulation.narrowing import narrowed_model
from partita.accuracy.meter import Case, Meter, identity_of
from partita.accuracy.narrowed_plan import NarrowedPlan, names_of, narrow_types_of
from partita.accuracy.scores import Scores, lowest, worst_of
from partita.asking.provider_probe import ProviderProbe
from partita.basics.errors import RunError, quoted
from partita.basics.progress import Progress, no_progress
from partita.devices.findings import Finding
from partita.modelgraph.model_writer import write_pieces
from partita.modelgraph.onnx_model.protos import use_full_precision
from partita.planning.plan import Plan
from partita.planning.ports import pieces_of
from partita.planning.variants.variant import Planned, PlannedModel
from partita.runtime.reference import SessionError

_Run: TypeAlias = Callable[[Values], dict[str, Any]]


class ProviderError(Exception):
    """A provider loads a piece and can't run it, as where it only compiles. The message is a clause that says so."""


class ProviderRuns:
    """It remembers every result, since a simulator is slow."""

    def __init__(self, meter: Meter, probes: Mapping[str, ProviderProbe], progress: Progress) -> None:
        self._meter, self._probes, self._progress = meter, probes, progress
        self._known: dict[Hashable, dict[Case, list[Scores]]] = {}
        self._errors: dict[Hashable, ProviderError] = {}

    def devices_in(self, planned: Planned) -> frozenset[str]:
        """The devices that narrow, have some nodes, and can be asked."""
        return frozenset(planned.narrowing_devices & self._probes.keys())

    def scores(self, planned: Planned, limit_db: float, likely_failure: Case | None) -> Scores:
        """Each output's worst score over all cases, or only over the one that is likely to fail, if it does."""
        if likely_failure and lowest(scores := self._scores(planned, [likely_failure])) < limit_db:
            return scores
        return self._scores(planned, self._meter.cases)

    def nodes_to_keep_off(self, planned: Planned, targets_db: Sequence[float]) -> dict[str, dict[str, Finding]]:
        """By device, the nodes at fault in the worst case that was run, for the first target that shows any.

        Plain rounding waits for the next round if there are worse faults: they hide how much of it the device really
        has, and the diagnosis overrates it. Where no node can be shown to be at fault, the later half of them leave,
        so that a few rounds end it.
        """
        by_case = self._known.get(_key_of(planned), {})
        case = min(by_case, key=lambda each: lowest(worst_of(by_case[each])))
        # Only the first step that fails starts from a state that is right.
        step = next(at for at, scores in enumerate(by_case[case]) if lowest(scores) < min(targets_db))
        variant, sample = planned.variants[case.variant], self._meter.steps(case)[step]
        plan = NarrowedPlan.of(variant)
        devices = {node.name: plan.device_of(node).name for node, _ in plan.movable()}
        asked = [node for node, _ in plan.movable() if devices[node.name] in self._probes]

        def margin(target_db: float, outputs: Values) -> float:
            return lowest(self._meter.feeds.scores({**sample.feed, **outputs}, sample)) - target_db

        found: dict[str, Finding] = {}
        with self._written(variant) as pieces:
            for target_db in targets_db:
                observed = lowest(by_case[case][step]) - target_db
                faults = diagnose(pieces, sample.feed, partial(margin, target_db), observed, self._progress).faults
                if found := {each.node: each.finding for each in faults if devices.get(each.node) in self._probes}:
                    break
        found = {name: finding for name, finding in found.items() if finding.cause != "rounding"} or found
        if not found:
            found = {
                node.name: Finding(cause="wrong-result", tensor=node.outputs[0]) for node in asked[len(asked) // 2 :]
            }
        kept_off: dict[str, dict[str, Finding]] = {}
        for node in (each for each in asked if each.name in found):
            finding = found[node.name].model_copy(update={"basis": "device"})
            kept_off.setdefault(devices[node.name], {}).update(dict.fromkeys(sorted(names_of(node)), finding))
        return kept_off

    def _scores(self, planned: Planned, cases: Sequence[Case]) -> Scores:
        known = self._known.setdefault(key := _key_of(planned), {})
        if key in self._errors:
            raise self._errors[key]
        for index, variant in enumerate(planned.variants):
            if new := [case for case in cases if case.variant == index and case not in known]:
                try:
                    with self._written(variant) as pieces:
                        known |= self._measured(new, pieces, variant.plan)
                except ProviderError as error:
                    if not any(self._probes[name].only_compiles() for name in self.devices_in(planned)):
                        fix = "Keep the operator at fault off the device with except_ops."
                        message = f"The plan would fail, since {str(error).rstrip('.')}. {fix}"
                        raise RunError("piece-failed", message) from None
                    self._errors[key] = error
                    raise
        return worst_of(scores for case in cases for scores in known[case])

    def _measured(self, cases: Sequence[Case], pieces: Sequence[Piece], plan: Plan) -> dict[Case, list[Scores]]:
        """Each piece runs the same step of all the cases, and is then unloaded unless a later step needs it."""
        steps = {case: self._meter.steps(case) for case in cases}
        longest = max(map(len, steps.values()))
        scores: dict[Case, list[Scores]] = {case: [] for case in cases}
        values: dict[Case, dict[str, Any]] = {case: {} for case in cases}
        last_use = {name: at for at, each in enumerate(plan.subgraphs) for name in each.input_names}
        feeds, kept = self._meter.feeds, {*plan.outputs, *(each.input for each in plan.state)}
        with ExitStack() as loaded:
            runs: dict[int, _Run] = {}
            for step in range(longest):
                samples = {case: steps[case][step] for case in values if step < len(steps[case])}
                values = {
                    case: feeds.with_own_state(case.variant, each, values[case]) for case, each in samples.items()
                }
                for at, piece in enumerate(pieces if values else ()):
                    self._progress("running on the provider", (step + at / len(pieces)) / longest)
                    if at not in runs:
                        runs[at] = loaded.enter_context(_on_provider(piece)) if piece.device else _on_cpu(piece)
                    live = {*kept, *(name for name, reader in last_use.items() if reader > at)}
                    values = dict(_after(runs[at], values, live))
                    if longest == 1:
                        runs.clear()
                        loaded.close()
                for case, sample in samples.items():
                    failed = dict.fromkeys(sample.wanted, -math.inf)
                    scores[case].append(feeds.scores(values[case], sample) if case in values else failed)
        return scores

    @contextmanager
    def _written(self, variant: PlannedModel) -> Iterator[list[Piece]]:
        problem, layout = variant.problem, variant.solution.layout
        files = pieces_of(problem, layout, variant.plan)
        scratch = next(iter(self._probes.values())).folder
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            write_pieces([(variant.model, files)], Path(folder), no_progress)
            pieces = []
            for file, (index, _) in zip(files, layout, strict=True):
                instance = problem.instances[index]
                probe, types = self._probes.get(instance.device.name), narrow_types_of(instance.device)
                device = ProviderDevice(probe.process, probe.runtime_of(instance.name)) if probe and types else None
                pieces.append(Piece(Path(folder, file.file), device, types))
            yield pieces


def _key_of(planned: Planned) -> Hashable:
    return tuple(
        (identity_of(NarrowedPlan.of(variant).model), *((each.device, *each.nodes) for each in variant.plan.subgraphs))
        for variant in planned.variants
    )


def _after(run: _Run, values: Mapping[Case, Values], live: Set[str]) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Each case's live tensors after a piece. A case ends where a wrong number has become an index that can't be."""
    for case, own in values.items():
        with suppress(SessionError):
            yield case, {name: value for name, value in {**own, **run(own)}.items() if name in live}


@contextmanager
def _on_provider(piece: Piece) -> Iterator[_Run]:
    assert isinstance(piece.device, ProviderDevice)
    model, device = piece.open_file(), piece.device

    def checked(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except SessionError as error:
            raise ProviderError(f"the provider {quoted(device.runtime.provider)} can't run a piece: {error}") from None

    with ExitStack() as stack:
        run = checked(stack.enter_context, device.process.session(device.runtime, piece.file))
        yield lambda values: checked(run, inputs_of(model, values))


def _on_cpu(piece: Piece) -> _Run:
    """The piece on the CPU, and emulated if its device narrows.

    Each run has a session of its own, since only a session's first run draws the reference's random numbers.
    """
    model = piece.open_file()
    for node in model.nodes():
        use_full_precision(node)
    if piece.computes_in:
        model.proto = narrowed_model(model.proto, piece.computes_in)
    if model.seed():
        return lambda values: run_on(piece.on_cpu(model), values)
    return partial(run_on, piece.on_cpu(model))
