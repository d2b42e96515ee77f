"""Finds the node at fault inside a bundle's pieces, with `diagnose`."""

import math
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from partita.accuracy.diagnosis.diagnose import Diagnosis, Fault, diagnose
from partita.accuracy.diagnosis.piece import Piece, ProviderDevice, Values
from partita.basics.errors import PartitaError, listed, printable, quoted
from partita.basics.progress import Progress
from partita.basics.quantities import counted
from partita.bundles.bundle import Bundle
from partita.devices.number_types import emulated_types, provider_computes_in
from partita.execution.engine import EngineOptions
from partita.execution.loaded_piece import piece_title
from partita.execution.run_settings import instance_named
from partita.execution.verification.criteria import Criteria
from partita.execution.verification.result import PLAN_AGAIN, Culprit
from partita.execution.verification.whole_model import planned_model
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.planning.plan import Plan, PlannedInstance
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.provider_process import ProviderProcess
from partita.runtime.reference import ReferenceModel
from partita.runtime.runtime_settings import Runtime

# More pins than this are no advice that anyone would type. Each that is looked for takes a few runs of the model.
_MOST_PINS = 8
_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class NodeSearch:
    """One feed on which a bundle failed."""

    bundle: Bundle
    options: EngineOptions
    feed: Values
    reference: Values
    """The whole model's outputs, and its tensors at the cuts."""
    criteria: Criteria
    failed: Mapping[str, ValueDifference]
    """The outputs that failed."""
    progress: Progress

    def on_devices(self) -> Diagnosis:
        """Diagnoses all pieces of providers together. It finds nothing if a provider crashes or hangs."""
        plan, runtimes = self.bundle.plan, self.options.runtimes
        with suppress(PartitaError), ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="partita-")))
            devices = {}
            for number, (name, runtime) in enumerate(runtimes.items()):
                if not runtime.is_cpu:
                    process = ProviderProcess(name, runtime.provider, _TIMEOUT_S, folder / f"{number}.log")
                    stack.enter_context(closing(process))
                    devices[name] = ProviderDevice(process, runtime, self.options.custom_ops)
            pieces = [
                Piece(
                    self.bundle.folder / str(each.file),
                    devices.get(each.device),
                    _computes_in(instance_named(plan, each.device)),
                    custom_ops=self.options.custom_ops,
                )
                for each in plan.subgraphs
            ]
            return self._diagnose(pieces, self.feed, _MOST_PINS)
        return Diagnosis()

    def culprit_of(self, diagnosis: Diagnosis) -> Culprit:
        """The first of the faults that `on_devices` found."""
        plan, fault = self.bundle.plan, diagnosis.faults[0]
        subgraph = plan.subgraphs[fault.piece]
        nodes = list(dict.fromkeys(name for each in diagnosis.faults for name in _user_names(plan, each)))
        title = piece_title(fault.piece, subgraph)
        message = f"The first node at fault is {_named(plan, fault)}, in {title}: {fault.finding.clause}."
        return Culprit(
            subgraph=fault.piece,
            file=subgraph.file,
            device=subgraph.device,
            node=nodes[0],
            cause=fault.finding.cause,
            tensor=fault.finding.tensor,
            max_error=fault.max_error,
            keep_off=nodes if diagnosis.is_complete else [],
            message=f"{message}\n{_remedy(plan, nodes, diagnosis.is_complete)}\n{PLAN_AGAIN}",
            inputs={name: diagnosis.values[name] for name in subgraph.input_names},
            expected={name: self.reference.get(name, diagnosis.values[name]) for name in subgraph.output_names},
        )

    def with_node(self, culprit: Culprit, model: Path) -> Culprit:
        """Adds the node to a piece that differs from the whole model on the CPU."""
        runtime = self.options.runtimes[culprit.device]
        on_cpu = partial(_run_once, runtime if runtime.is_cpu else Runtime(fuser="none"), self.options)
        file = self.bundle.folder / str(culprit.file)
        reference = partial(planned_model, model, self.bundle.plan)
        piece = Piece(file, on_cpu, reference=reference, custom_ops=self.options.custom_ops)
        with suppress(PartitaError):
            for fault in self._diagnose([piece], {**self.feed, **culprit.inputs}, limit=1).faults:
                plan = self.bundle.plan
                message = (
                    f"{culprit.message}\nThe first node at fault is {_named(plan, fault)}: on the CPU too, it gives "
                    f"another {quoted(fault.finding.tensor)} than the model does from the same tensors."
                )
                found = {"node": _user_names(plan, fault)[0], "cause": fault.finding.cause, "message": message}
                return culprit.model_copy(update=found)
        return culprit

    def margin(self, outputs: Values) -> float:
        """By how many dB the outputs that failed pass with these values."""
        compare = self.criteria.compare
        return self._lowest({name: compare(name, outputs[name], self.reference[name]) for name in self.failed})

    def _diagnose(self, pieces: Sequence[Piece], feed: Values, limit: int) -> Diagnosis:
        return diagnose(pieces, feed, self.margin, self._lowest(self.failed), self.progress, limit)

    def _lowest(self, differences: Mapping[str, ValueDifference]) -> float:
        return min((self.criteria.margin_db(*item) for item in differences.items()), default=math.inf)


def _computes_in(instance: PlannedInstance) -> Sequence[str]:
    """Not every bundle records it."""
    return emulated_types(instance.computes_in or provider_computes_in(instance.runtime) or (), instance.runtime)


def _run_once(runtime: Runtime, options: EngineOptions, model: EditableModel, feed: Values) -> dict[str, Any]:
    return ReferenceModel(partial(model.open, runtime, options.custom_ops)).run(feed)


def _user_names(plan: Plan, fault: Fault) -> list[str]:
    """The nodes of the user's model that the node stands for."""
    names = [fault.node]
    for rewrite in reversed(plan.rewrites):
        if rewrite.nodes and names[0] in rewrite.new_nodes and names[0] not in rewrite.nodes:
            names = rewrite.nodes
    return names


def _named(plan: Plan, fault: Fault) -> str:
    name = _user_names(plan, fault)[0]
    return f"{quoted(name)} ({printable(fault.op)}{'' if name == fault.node else ' in its rewritten form'})"


def _remedy(plan: Plan, nodes: Sequence[str], is_complete: bool) -> str:
    fallback = next((each.device for each in plan.instances if each.fallback), "cpu")
    pins = " ".join(f"--pin {shlex.quote(printable(f'{name}={fallback}'))}" for name in nodes)
    if is_complete:
        return f"Without the errors of {counted(len(nodes), 'node')}, a trial on this feed passes: {pins}"
    if len(nodes) == 1:
        return f"Other nodes may be at fault too. To keep this one off the device: {pins}"
    return f"Also at fault: {listed(nodes[1:], 3)}. Pinning those may not be enough."
