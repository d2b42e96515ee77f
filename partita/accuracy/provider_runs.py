"""Runs a plan's pieces on the providers that are asked, which have the last word on its accuracy."""

import math
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from partita.accuracy.diagnosis.diagnose import diagnose
from partita.accuracy.diagnosis.piece import Piece, ProviderDevice, Values, inputs_of, run_on
from partita.accuracy.emulation.narrowing import narrowed_model
from partita.accuracy.meter import Case, Meter, identity_of
from partita.accuracy.narrowed_plan import NarrowedPlan, names_of, narrow_types_of
from partita.accuracy.scores import Scores, lowest, scores_of, worst_of
from partita.asking.provider_probe import ProviderProbe
from partita.basics.progress import Progress, no_progress
from partita.devices.findings import Finding
from partita.modelgraph.model_writer import write_pieces
from partita.planning.ports import pieces_of
from partita.planning.variants.variant import Planned, PlannedModel
from partita.runtime.reference import SessionError

_Run: TypeAlias = Callable[[Values], dict[str, Any]]


class ProviderRuns:
    """It remembers every result, since a simulator is slow."""

    def __init__(self, meter: Meter, probes: Mapping[str, ProviderProbe], progress: Progress) -> None:
        self._meter, self._probes, self._progress = meter, probes, progress
        self._steps: dict[Hashable, dict[Case, list[Scores]]] = {}

    def devices_in(self, planned: Planned) -> set[str]:
        """The devices that narrow, have some nodes, and can be asked."""
        return planned.narrowing_devices & self._probes.keys()

    def scores(self, planned: Planned) -> Scores:
        """Each output's worst score over all cases."""
        return worst_of(scores for steps in self._by_case(planned).values() for scores in steps)

    def nodes_to_keep_off(self, planned: Planned, targets_db: Sequence[float]) -> dict[str, dict[str, Finding]]:
        """By device, the nodes at fault in the worst case, for the first of the targets that shows any.

        Where no node can be shown to be at fault, the later half of them leave, so that a few rounds end it.
        """
        by_case = self._by_case(planned)
        case = min(by_case, key=lambda each: lowest(worst_of(by_case[each])))
        # Only the first step that fails starts from a state that is right.
        step = next(at for at, scores in enumerate(by_case[case]) if lowest(scores) < min(targets_db))
        variant, sample = planned.variants[case.variant], self._meter.steps(case)[step]
        plan = NarrowedPlan.of(variant)
        devices = {node.name: plan.device_of(node).name for node, _ in plan.movable()}
        asked = [node for node, _ in plan.movable() if devices[node.name] in self._probes]

        def margin(target_db: float, outputs: Values) -> float:
            return lowest(scores_of({**sample.feed, **outputs}, sample.wanted)) - target_db

        found: dict[str, Finding] = {}
        with self._written(variant) as pieces:
            for target_db in targets_db:
                observed = lowest(by_case[case][step]) - target_db
                faults = diagnose(pieces, sample.feed, partial(margin, target_db), observed, self._progress).faults
                if found := {each.node: each.finding for each in faults if each.node in devices}:
                    break
        if not found:
            found = {
                node.name: Finding(cause="wrong-result", tensor=node.outputs[0]) for node in asked[len(asked) // 2 :]
            }
        kept_off: dict[str, dict[str, Finding]] = {}
        for node in (each for each in asked if each.name in found):
            finding = found[node.name].model_copy(update={"basis": "device"})
            kept_off.setdefault(devices[node.name], {}).update(dict.fromkeys(sorted(names_of(node)), finding))
        return kept_off

    def _by_case(self, planned: Planned) -> dict[Case, list[Scores]]:
        by_case: dict[Case, list[Scores]] = {}
        for index, variant in enumerate(planned.variants):
            placement = tuple((each.device, *each.nodes) for each in variant.plan.subgraphs)
            if (key := (index, identity_of(NarrowedPlan.of(variant).model), placement)) not in self._steps:
                with self._written(variant) as pieces:
                    self._steps[key] = self._measured(index, pieces)
            by_case |= self._steps[key]
        return by_case

    def _measured(self, variant: int, pieces: Sequence[Piece]) -> dict[Case, list[Scores]]:
        """Each piece runs the same step of all cases, and is unloaded unless a later step needs it."""
        cases = {case: self._meter.steps(case) for case in self._meter.cases if case.variant == variant}
        longest = max(map(len, cases.values()))
        scores: dict[Case, list[Scores]] = {case: [] for case in cases}
        values: dict[Case, dict[str, Any]] = {case: {} for case in cases}
        with ExitStack() as loaded:
            runs: dict[int, _Run] = {}
            for step in range(longest):
                own_state = partial(self._meter.feeds.with_own_state, variant)
                values = {
                    case: dict(own_state(cases[case][step], last))
                    for case, last in values.items()
                    if step < len(cases[case])
                }
                running = list(values)
                for at, piece in enumerate(pieces):
                    self._progress("running on the provider", (step + at / len(pieces)) / longest)
                    # The reference ran, so a piece that doesn't is as wrong as can be.
                    ran = {}
                    with suppress(SessionError):
                        if values and (at not in runs or piece.device is None):
                            runs[at] = loaded.enter_context(_loaded(piece)) if piece.device else _on_cpu(piece)
                        ran = {case: own | runs[at](own) for case, own in values.items()}
                    values = ran
                    if longest == 1:
                        loaded.close()
                        runs.clear()
                for case in running:
                    wanted = cases[case][step].wanted
                    scores[case].append(scores_of(values[case], wanted) if values else dict.fromkeys(wanted, -math.inf))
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


@contextmanager
def _loaded(piece: Piece) -> Iterator[_Run]:
    """The piece on its provider."""
    assert isinstance(piece.device, ProviderDevice)
    model = piece.open_file()
    with piece.device.process.session(piece.device.runtime, piece.file) as run:
        yield lambda values: run(inputs_of(model, values))


def _on_cpu(piece: Piece) -> _Run:
    """The piece on the CPU, and emulated if its device narrows.

    Each run has a session of its own, since only a session's first run draws the reference's random numbers.
    """
    model = piece.open_file()
    if piece.computes_in:
        model.proto = narrowed_model(model.proto, piece.computes_in)
    if model.seed():
        return lambda values: run_on(piece.on_cpu(model), values)
    return partial(run_on, piece.on_cpu(model))
