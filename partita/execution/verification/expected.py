"""Runs the whole model first, and keeps its feeds and outputs, so that it can be freed before the pieces load."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, PartitaError
from partita.execution.verification.later_steps import state_faults
from partita.execution.verification.rounding import add_rounding_errors, phase_of
from partita.execution.verification.samples import choose_samples
from partita.execution.verification.whole_model import WholeModel, model_before, planned_model
from partita.feeds.original_form import original_form
from partita.feeds.reference import Sample
from partita.feeds.steps import steps_of_model
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import reached_from, table_rows
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.modelgraph.onnx_model.protos import use_full_precision
from partita.planning.plan import Plan
from partita.runtime.runtime_settings import Fuser, Runtime
from partita.runtime.sessions import reuse_no_buffers

# A value on the edge of a step crosses it in half of the trials. More of them make only a failing check slower.
_TRIALS = 17
_N_BITS = "com.microsoft:MatMulNBits"


class Expected:
    """What the whole model gives for the feeds in `given`, and for made-up ones where those are too few."""

    def __init__(
        self,
        model: Path,
        plan: Plan,
        given: Sequence[Mapping[str, Any]],
        fuser: Fuser,
        custom_ops: Sequence[str | os.PathLike[str]],
    ) -> None:
        self._model, self._plan, self._runtime, self._custom_ops = model, plan, Runtime(fuser=fuser), custom_ops
        self.random_operators: list[str] = []
        plan = original_form(plan)
        file = self._file()
        graph = ir.read_body(file.proto.graph)
        empty = {each.name for each in plan.tensors if 0 in (each.shape or ())}
        reached = reached_from(graph, set(plan.inputs) - plan.fixed_values.keys() - empty)
        self.varying = [name for name in plan.outputs if name in reached and name not in empty]
        """The outputs that aren't constant by construction, as a weight or a shape is."""
        self.state_faults = state_faults(graph, plan)
        integers = [each.name for each in plan.tensors if each.role == "input" and "int" in (each.dtype or "")]
        tables, before = table_rows(graph, integers), model_before(model, plan, custom_ops)
        whole = WholeModel(file, self._plan, self._runtime, custom_ops, tables=tables, before=before)
        del file, graph, before
        requests = choose_samples(whole, plan, given, self.varying)
        self.notes = list(whole.notes)
        self.samples = [*requests, *(steps_of_model(whole, plan, requests[0]) if plan.state else ())]
        """The requests, and then the steps of a sequence."""
        if self.random_operators:
            # Trying inputs drew random numbers. The pieces will draw their first.
            del whole
            self.samples = list(self._replayed(self._load(self._file()), self.samples, {}))

    def tensors_at_cuts(self, sample: Sample) -> dict[str, Any]:
        """The model's own values of the subgraphs' outputs, by name."""
        file = self._file()
        file.expose({name for subgraph in self._plan.subgraphs for name in subgraph.output_names})
        try:
            return sample.wanted | self._load(file).run(sample.feed)
        except PartitaError:
            # The model's own outputs still narrow a fault down.
            return sample.wanted

    def with_rounding_errors(
        self, other_kernels: Collection[str], positions: Collection[int]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """The outputs for the samples at `positions`, in trial after trial. The caller may remove positions."""
        types, whole = self._tensor_types(), None
        for trial in range(_TRIALS):
            if not positions:
                return
            if whole is None or self.random_operators:
                whole, file = None, self._file()
                add_rounding_errors(file, types, self._plan, other_kernels)
                try:
                    whole = WholeModel(file, self._plan, self._runtime, self._custom_ops, reuse_no_buffers)
                except InputError:
                    # Its opset is too old for the added nodes, so no rounding is allowed for.
                    return
                del file
            # A step needs those before it, and a random model all that drew numbers before it.
            last = max(positions)
            needed = [
                position
                for position, sample in enumerate(self.samples[: last + 1])
                if position in positions or sample.step or self.random_operators
            ]
            with suppress(InputError):
                samples = self._replayed(whole, [self.samples[position] for position in needed], phase_of(trial))
                yield from ((position, sample.wanted) for position, sample in zip(needed, samples, strict=True))

    def _file(self) -> EditableModel:
        file = planned_model(self._model, self._plan)
        self.random_operators = file.seed()
        # The nodes that replace a MatMulNBits don't round as its kernel may.
        if replaced := {name for each in self._plan.rewrites for name in each.nodes if _N_BITS in each.ops}:
            for node in ir.read_body(file.proto.graph).nodes:
                if node.name in replaced:
                    use_full_precision(node.proto)
        return file

    def _load(self, file: EditableModel) -> WholeModel:
        return WholeModel(file, self._plan, self._runtime, self._custom_ops)

    def _tensor_types(self) -> dict[str, str]:
        file = self._file()
        file.expose({name for node in file.proto.graph.node for name in node.output if name})
        return {each.name: each.type for each in self._load(file).model.runner.session.get_outputs()}

    def _replayed(self, whole: WholeModel, samples: Sequence[Sample], more: Mapping[str, Any]) -> Iterator[Sample]:
        """The samples with this session's outputs. A later step gets its state, and each feed gets `more`."""
        state: dict[str, Any] = {}
        pairs = original_form(self._plan).state
        for sample in samples:
            feed = sample.feed | state if sample.step > 1 else sample.feed
            wanted = whole.run({**feed, **more})
            state = {each.input: wanted[each.output] for each in pairs if each.output}
            yield sample._replace(feed=feed, wanted=wanted)
