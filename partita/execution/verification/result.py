"""The result of `verify`, and its text."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from partita.basics.errors import listed, printable
from partita.basics.quantities import counted
from partita.basics.records import Record, Result
from partita.devices.findings import FindingCause
from partita.execution.declined_nodes import Declined, fallback_messages
from partita.execution.verification.spread import Spread
from partita.runtime.comparison.differences import Tolerance, ValueDifference
from partita.runtime.comparison.gates import AccuracyGates
from partita.runtime.runtime_settings import Fuser
from partita.runtime.value_text import named_forms

_MOST_ROWS = 12
PLAN_AGAIN = (
    "Partition again with these inputs as --samples, a --min-sqnr-db that is high enough, and ask_provider on the "
    "device. If the device has computes_in, Partita then finds the nodes to keep off it."
)


class Culprit(Record):
    """The piece at fault, and the node in it."""

    subgraph: int
    file: str | None
    device: str
    node: str | None = None
    """The first node at fault, as the model names it. It is null if none could be shown to be."""
    cause: FindingCause | None = None
    keep_off: Sequence[str] = ()
    """The nodes to pin to the fallback, if a few are enough for this feed."""
    tensor: str | None = None
    max_error: float | None = None
    message: str
    reproduction: str | None = None
    inputs: Mapping[str, Any] = Field(exclude=True, repr=False)
    expected: Mapping[str, Any] = Field({}, exclude=True, repr=False)


class VerifyResult(Result):
    passed: bool
    outputs: dict[str, ValueDifference] = {}
    """Each output's difference on the worst sample, or else on the first feed that failed, or else on the first.

    It is empty if a piece failed."""
    samples: int = 0
    """How many of the user's feeds ran."""
    over_samples: dict[str, Spread] = {}
    """Each output's worst and median over those."""
    not_shown: Sequence[str] = ()
    """The outputs for which a wrong bundle would have passed too, on every feed."""
    state_faults: Sequence[str] = ()
    stand_in: Sequence[str] = ()
    """The devices for which the CPU ran."""
    narrowing_unchecked: dict[str, list[str]] = {}
    """Those of them that narrow numbers, with their types. A pass then says nothing about their results."""
    tolerance: Tolerance
    accuracy_gates: AccuracyGates
    top_k: int
    fuser: Fuser
    """The optimization level at which the pieces gave `outputs`. With several, it is the first accelerator's."""
    declined: list[Declined] = []
    warnings: list[str] = []
    made_up_inputs: bool
    inputs: dict[str, str] = {}
    """The feed that `outputs` is for."""
    feeds: int = 0
    """How many feeds were checked, with the steps of a sequence."""
    random_operators: Sequence[str] = ()
    changed_files: Sequence[str] = ()
    notes: Sequence[str]
    culprit: Culprit | None = None
    variants: dict[str, "VerifyResult"] = {}
    """Each variant's result, by name. The other fields are those of the first that failed, or else of the first."""

    @property
    def ok(self) -> bool:
        return self.passed

    def text(self) -> str:
        if self.variants:
            return "\n".join(f"Variant {printable(name)}: {each.text()}" for name, each in self.variants.items())
        lines = [self._headline()]
        worst_first = sorted(self.outputs.items(), key=lambda item: (item[1].passed, -item[1].max_error))
        lines += _rows(worst_first)
        if self.samples > 1 and self.outputs:
            lines.append(f"That is the worst feed. Over {counted(self.samples, 'sample')}:")
            lines += _rows(sorted(self.over_samples.items(), key=lambda item: item[1].worst.sqnr_db))
        if self.not_shown and self.outputs:
            lines.append(
                f"On every feed, {listed(self.not_shown)} is empty, constant or NaN, or varies no more than the check "
                "allows. Give real inputs on which it shows more, with --inputs FILE.npz."
            )
        lines += self.state_faults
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
            others = f" That is one of {self.feeds} feeds." * (self.feeds > 1)
            lines.append(f"Made-up inputs: {named_forms(self.inputs)}.{others}")
        lines.append(f"Tolerance: {self.tolerance}. Optimization level: {self.fuser}.")
        if gates := str(self.accuracy_gates):
            lines.append(f"Gates: {gates}. Top-k agreement is for k = {self.top_k}.")
        if self.stand_in:
            lines.append("To check on a device, set its runtime.provider in the devices file, and partition again.")
        return "\n".join([*lines, *self.notes, ""])

    def _headline(self) -> str:
        stand_in = f" The CPU stood in for {listed(self.stand_in)}." if self.stand_in else ""
        outputs_match = self.outputs and all(each.passed for each in self.outputs.values())
        if self.passed and self.narrowing_unchecked:
            types = " and ".join(sorted({name for each in self.narrowing_unchecked.values() for name in each}))
            verdict = "OK: the cut is right, but this is no check of the device's results."
            stand_in += f" It doesn't narrow to {printable(types)}, as {listed(list(self.narrowing_unchecked))} would."
        elif self.passed:
            verdict = "OK: the pieces match the whole model."
        elif outputs_match and self.changed_files:
            verdict = "FAILED: the outputs match, but the bundle is not as it was written."
        elif outputs_match and self.state_faults:
            verdict = "FAILED: the outputs match, but the state was not shown to be carried rightly."
        elif self.not_shown and (outputs_match or not self.feeds):
            verdict = f"FAILED: nothing was shown about {listed(self.not_shown)}."
        elif outputs_match:
            verdict = "FAILED: the outputs match, but not every node ran on its device."
        else:
            verdict = "FAILED: the pieces don't give the whole model's outputs."
        return verdict + stand_in


def _rows(outputs: Sequence[tuple[str, object]]) -> list[str]:
    rows = [f"  {printable(name)}: {value}" for name, value in outputs[:_MOST_ROWS]]
    return [*rows, f"  and {len(outputs) - _MOST_ROWS} more outputs"] if len(outputs) > _MOST_ROWS else rows
