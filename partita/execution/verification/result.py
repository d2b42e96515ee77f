"""The result of `verify`, and its text."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from partita.basics.errors import listed, printable
from partita.basics.records import Record, Result
from partita.execution.declined_nodes import Declined, fallback_messages
from partita.runtime.comparison.differences import Tolerance, ValueDifference
from partita.runtime.comparison.gates import AccuracyGates
from partita.runtime.runtime_settings import Fuser
from partita.runtime.value_text import named_forms

_MOST_ROWS = 12


class Culprit(Record):
    """The piece at fault."""

    subgraph: int
    file: str | None
    device: str
    tensor: str | None = None
    max_error: float | None = None
    message: str
    reproduction: str | None = None
    only_rounds: bool = Field(False, exclude=True)
    """Whether every piece is within tolerance by itself, and this one is merely the first that isn't exact."""
    inputs: Mapping[str, Any] = Field(exclude=True, repr=False)
    expected: Mapping[str, Any] = Field({}, exclude=True, repr=False)


class VerifyResult(Result):
    passed: bool
    outputs: dict[str, ValueDifference]
    """The difference in each output. It is empty if a piece failed."""
    tolerance: Tolerance
    accuracy_gates: AccuracyGates
    top_k: int
    fuser: Fuser
    """The optimization level at which the pieces gave `outputs`. With several, it is the first accelerator's."""
    declined: list[Declined]
    warnings: list[str]
    made_up_inputs: bool
    inputs: dict[str, str]
    random_operators: Sequence[str]
    changed_files: Sequence[str]
    notes: Sequence[str]
    culprit: Culprit | None
    variants: dict[str, "VerifyResult"] = {}
    """Each variant's result, by name. The other fields are those of the first that failed, or else of the first."""

    @property
    def ok(self) -> bool:
        return self.passed

    def text(self) -> str:
        if self.variants:
            return "\n".join(f"Variant {printable(name)}: {each.text()}" for name, each in self.variants.items())
        if self.passed:
            lines = ["OK: the pieces match the whole model."]
        elif self.outputs and all(each.passed for each in self.outputs.values()):
            fault = "the bundle is not as it was written" if self.changed_files else "not every node ran on its device"
            lines = [f"FAILED: the outputs match, but {fault}."]
        else:
            lines = ["FAILED: the pieces don't give the whole model's outputs."]
        worst_first = sorted(self.outputs.items(), key=lambda item: (item[1].passed, -item[1].max_error))
        lines += [f"  {printable(name)}: {difference}" for name, difference in worst_first[:_MOST_ROWS]]
        if len(worst_first) > _MOST_ROWS:
            lines.append(f"  and {len(worst_first) - _MOST_ROWS} more outputs")
        lines += fallback_messages([each for each in self.declined if each.strict])
        if self.culprit:
            lines.append(self.culprit.message)
        if self.changed_files:
            lines.append(f"Changed since the bundle was written: {listed(self.changed_files)}.")
        if self.culprit and (saved := self.culprit.reproduction):
            lines.append(f"Saved that piece with inputs.npz and expected.npz in {printable(saved)}.")
        elif self.culprit:
            lines.append("Add --save-repro DIR to save that piece with its inputs.")
        if self.made_up_inputs and self.inputs:
            lines.append(f"Made-up inputs: {named_forms(self.inputs)}.")
        bounds = self.tolerance
        lines.append(f"Tolerance: rtol {bounds.rtol:g}, atol {bounds.atol:g}. Optimization level: {self.fuser}.")
        if gates := str(self.accuracy_gates):
            lines.append(f"Gates: {gates}. Top-k agreement is for k = {self.top_k}.")
        return "\n".join([*lines, *self.notes, ""])
