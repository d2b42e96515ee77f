"""What a value must meet to pass, and the defaults that fit a plan's devices."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from partita.execution.run_settings import instance_named
from partita.execution.verification.spread import decibels_of
from partita.planning.plan import Plan, PlannedSubgraph, PlannedTensor
from partita.runtime.comparison.differences import Tolerance, ValueDifference, compare
from partita.runtime.comparison.gates import AccuracyGates
from partita.runtime.runtime_settings import Runtime, short_name

DEFAULT_TOP_K = 5

# A tighter default finds smaller faults, and makes more right bundles wait for their rounding to be measured.
DEFAULT_TOLERANCE = Tolerance(1e-4, 1e-4, scaled=True)
_OTHER_PROVIDER = Tolerance(1e-3, 1e-3, scaled=True)
# Averages would hide a few wrong elements in a large output, so the largest error is held too.
GATES_BY_PRECISION = {
    "float16": AccuracyGates(min_cosine=0.999, min_sqnr_db=30, max_error_share=0.05),
    "int8": AccuracyGates(min_cosine=0.98, min_sqnr_db=15, max_error_share=0.25),
}
# These compute float32 as float32. Others may not: CUDA multiplies in TF32, which is as precise as float16.
_FULL_PRECISION = ("azure", "webgpu", "xnnpack")
# Quantized weights alone round nothing that the whole model doesn't.
_QUANTIZED = ("QuantizeLinear", "QLinear", "QGemm", "Integer")


@dataclass(frozen=True)
class UserCriteria:
    """What the user asked for."""

    rtol: float | None = None
    atol: float | None = None
    gates: AccuracyGates = field(default_factory=AccuracyGates)
    top_k: int = DEFAULT_TOP_K

    @property
    def sets_limits(self) -> bool:
        return self != UserCriteria(top_k=self.top_k)

    @property
    def sets_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None


@dataclass(frozen=True)
class Criteria:
    user: UserCriteria
    gates: AccuracyGates
    """The user's, which every value must meet, or else those by which a value in `from_providers` may pass."""
    from_providers: Collection[str]
    """The tensors that a provider other than the CPU's had a part in."""
    quantized: Mapping[str, PlannedTensor]
    """The tensors that are compared as the real numbers that they stand for."""
    notes: Sequence[str]
    """Why the defaults are as they are."""
    planned: Mapping[str, AccuracyGates] = field(default_factory=dict)
    """The plan's own limit, which takes the place of `gates` in the tensors that a narrowing device had a part in."""

    def gates_of(self, name: str) -> AccuracyGates:
        return self.planned.get(name, self.gates)

    def default_tolerance(self, name: str) -> Tolerance:
        return _OTHER_PROVIDER if name in self.from_providers else DEFAULT_TOLERANCE

    def tolerance_of(self, name: str) -> Tolerance:
        tolerance = self.default_tolerance(name)
        if self.user.atol is not None:
            tolerance = Tolerance(tolerance.rtol, self.user.atol)
        return tolerance if self.user.rtol is None else replace(tolerance, rtol=self.user.rtol)

    def compare(self, name: str, got: Any, wanted: Any) -> ValueDifference:
        """The difference in the tensor of this name, with its verdict."""
        if (tensor := self.quantized.get(name)) and _are_alike_integers(got, wanted):
            got, wanted = _dequantized(got, tensor), _dequantized(wanted, tensor)
        difference = compare(got, wanted, self.tolerance_of(name), self.user.top_k)
        # Integers that stand for no real numbers, such as indexes, have no rounding to allow for.
        is_gated = self.user.sets_limits or (difference.wrong and difference.peak and name in self.from_providers)
        gates = self.gates_of(name)
        if not is_gated or not gates.apply_to(difference):
            return difference
        return replace(difference, failed_gates=gates.failed_by(difference), by_gates=not self.user.sets_tolerance)

    def margin_db(self, name: str, difference: ValueDifference) -> float:
        """About how many dB the tensor has to spare. It is below 0 just if it fails, and rises with the SQNR."""
        level = decibels_of(difference)
        needed = self.gates_of(name).min_sqnr_db
        if needed is None:
            needed = -20 * math.log10(self.default_tolerance(name).rtol)
        # A limit of another kind may fail what has the SQNR that is needed.
        return max(level - needed, 0) if difference.passed else min(level - needed, -1 / max(level, 1))


def criteria_for(plan: Plan, runtimes: Mapping[str, Runtime], user: UserCriteria) -> Criteria:
    """What the user gave, or else the defaults."""
    pieces = [subgraph for subgraph in plan.subgraphs if not runtimes[subgraph.device].is_cpu]
    gates, notes, planned = user.gates, [], {}
    if not user.sets_limits and (precision := _lowest_precision(plan, pieces, runtimes)):
        gates = GATES_BY_PRECISION[precision]
        notes = [f"A device may compute in {precision}, so an output beyond the tolerance may pass by the gates."]
        narrowing = [each for each in pieces if instance_named(plan, each.device).computes_in]
        if plan.accuracy and narrowing:
            own = AccuracyGates(min_sqnr_db=plan.accuracy.min_sqnr_db)
            planned = dict.fromkeys(_reached_from(plan, narrowing), own)
            if _reached_from(plan, pieces).intersection(plan.outputs) <= planned.keys():
                gates, notes = own, []
            notes.append(f"The plan was made for {own}, which is the gate for what a narrowing device had a part in.")
    is_gated = gates != AccuracyGates() and not user.sets_tolerance
    quantized = {each.name: each for each in plan.tensors if is_gated and each.scale is not None}
    return Criteria(user, gates, _reached_from(plan, pieces), quantized, notes, planned)


def _reached_from(plan: Plan, pieces: Sequence[PlannedSubgraph]) -> set[str]:
    """The outputs of these pieces, and of those that depend on them."""
    reached = {name for subgraph in pieces for name in subgraph.output_names}
    for subgraph in plan.subgraphs:
        if not reached.isdisjoint(subgraph.input_names):
            reached.update(subgraph.output_names)
    return reached


def _lowest_precision(plan: Plan, pieces: Sequence[PlannedSubgraph], runtimes: Mapping[str, Runtime]) -> str | None:
    """The key of `GATES_BY_PRECISION` for these pieces, if their providers may compute in less than float32."""
    ops = {op for subgraph in pieces for op in subgraph.ops}
    if any(word in op for op in ops for word in _QUANTIZED):
        return "int8"
    ends = {name for subgraph in pieces for name in (*subgraph.input_names, *subgraph.output_names)}
    has_halves = any(each.dtype in ("float16", "bfloat16") and each.name in ends for each in plan.tensors)
    narrows = any(short_name(runtimes[subgraph.device].provider) not in _FULL_PRECISION for subgraph in pieces)
    # The CPU may quantize this one's activations too.
    has_blocks = any(op.endswith("MatMulNBits") for op in ops)
    return "float16" if has_halves or narrows or has_blocks else None


def _are_alike_integers(got: Any, wanted: Any) -> bool:
    are_arrays = isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray)
    return are_arrays and (got.dtype, got.shape) == (wanted.dtype, wanted.shape) and wanted.dtype.kind in "iu"


def _dequantized(values: Any, tensor: PlannedTensor) -> Any:
    scale, zero = (np.asarray(each, np.float32) for each in (tensor.scale, tensor.zero_point or 0))
    axis = tensor.quantized_axis
    if axis is None or not values.ndim:
        return np.asarray((values - zero) * scale)
    return np.moveaxis((np.moveaxis(values, axis, -1) - zero) * scale, -1, axis)
