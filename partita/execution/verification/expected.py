"""Runs the whole model first, and keeps its feeds and outputs, so that it can be freed before the pieces load."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from partita.basics.errors import PartitaError
from partita.execution.editable_model import EditableModel
from partita.execution.verification.later_steps import steps_of_model, with_state
from partita.execution.verification.whole_model import Sample, WholeModel
from partita.planning.plan import Plan
from partita.runtime.runtime_settings import Fuser, Runtime


class Expected:
    """What the whole model gives for `inputs`, or for made-up ones."""

    def __init__(
        self,
        model: Path,
        plan: Plan,
        inputs: Mapping[str, Any] | None,
        fuser: Fuser,
        custom_ops: Sequence[str | os.PathLike[str]],
    ) -> None:
        self._model, self._plan, self._runtime, self._custom_ops = model, plan, Runtime(fuser=fuser), custom_ops
        self.random_operators: list[str] = []
        whole = self.load()
        feed = whole.feed(with_state(plan, inputs))
        if self.random_operators and inputs is None:
            # Trying inputs drew random numbers. The pieces will draw their first.
            del whole
            whole = self.load()
        self.request = Sample(feed, whole.run(feed))
        has_steps = plan.state and not self.random_operators
        self.steps = steps_of_model(whole, plan, self.request, inputs is None) if has_steps else []
        """The steps of a sequence, if the plan has state."""
        self.samples = [self.request, *self.steps]

    def load(self, exposed: Collection[str] = ()) -> WholeModel:
        """A new session, which has drawn no random numbers yet. The tensors in `exposed` are outputs too."""
        file = EditableModel(self._model)
        self.random_operators = file.seed()
        file.expose(set(exposed))
        return WholeModel(file, self._plan, self._runtime, self._custom_ops)

    def tensors_at_cuts(self, sample: Sample) -> dict[str, Any]:
        """The model's own values of the subgraphs' outputs, by name."""
        names = [name for subgraph in self._plan.subgraphs for name in subgraph.output_names]
        try:
            return sample.wanted | self.load(names).run(sample.feed)
        except PartitaError:
            # The model's own outputs still narrow a fault down.
            return sample.wanted
