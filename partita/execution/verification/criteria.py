"""What a value must meet to pass, and the defaults that fit a plan's devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from partita.basics.errors import listed
from partita.planning.plan import Plan, PlannedTensor
from partita.runtime.comparison.differences import Tolerance, ValueDifference, compare
from partita.runtime.comparison.gates import AccuracyGates
from partita.runtime.runtime_settings import Runtime, short_name

DEFAULT_TOP_K = 5

# A tighter default finds smaller faults, and fails more right bundles for their rounding.
_SAME_KERNELS = Tolerance(1e-4, 1e-5, scaled=True)
_OTHER_KERNELS = Tolerance(1e-3, 1e-4)
_BY_DTYPE = {"float16": Tolerance(1e-2, 1e-3), "bfloat16": Tolerance(5e-2, 1e-2)}
# The nodes after an approximation may magnify its error.
_APPROXIMATION_MARGIN = 10
# Averages would hide a few wrong elements in a large output, so the largest error is held too.
_BY_PRECISION = {
    "float16": AccuracyGates(min_cosine=0.999, min_sqnr_db=30, max_error_share=0.05),
    "int8": AccuracyGates(min_cosine=0.98, min_sqnr_db=15, max_error_share=0.25),
}
# Where optimization moves one value across a quantization step, later layers spread that: a quantized MiniLM then falls
# to 14 dB on some inputs. A run without optimization has checked the cut, so these need only catch a broken kernel.
_OPTIMIZED_INT8 = AccuracyGates(min_cosine=0.9, min_sqnr_db=7)
# These compute float32 as float32. Others may not: CUDA multiplies in TF32, which is as precise as float16.
_FULL_PRECISION = ("cpu", "azure", "webgpu", "xnnpack")
# Quantized weights alone round nothing that the whole model doesn't.
_QUANTIZED = ("QuantizeLinear", "QLinear", "QGemm", "Integer")


@dataclass(frozen=True)
class Criteria:
    tolerance: Tolerance
    gates: AccuracyGates
    top_k: int
    needs_tolerance: bool
    """Whether a value must be within the tolerance. If not, one that meets the gates passes too."""
    needs_gates: bool
    """Whether a value must meet the gates, as it must if the user set them. If not, the tolerance is enough."""
    quantized: Mapping[str, PlannedTensor]
    """The tensors that are compared as the real numbers that they stand for."""
    notes: Sequence[str]
    """Why the defaults are as they are."""

    def compare(self, name: str, got: Any, wanted: Any) -> ValueDifference:
        """The difference in the tensor of this name, with its verdict."""
        if (tensor := self.quantized.get(name)) and _are_alike_integers(got, wanted):
            got, wanted = _dequantized(got, tensor), _dequantized(wanted, tensor)
        difference = compare(got, wanted, self.tolerance, self.top_k)
        # Integers that stand for no real numbers, such as indexes, have no rounding to allow for.
        is_gated = self.needs_gates or (difference.wrong and difference.peak and not self.needs_tolerance)
        if not is_gated or not self.gates.apply_to(difference):
            return difference
        return replace(difference, failed_gates=self.gates.failed_by(difference), by_gates=not self.needs_tolerance)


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


def criteria_for(
    plan: Plan,
    runtimes: Mapping[str, Runtime],
    wanted: Mapping[str, Any],
    user: UserCriteria,
    is_optimized: bool = False,
) -> Criteria:
    """What the user gave, or else the defaults. `is_optimized` allows for the rounding of the CPU's optimizations."""
    tolerance, notes = _default_tolerance(plan, runtimes, wanted)
    if user.atol is not None:
        tolerance = Tolerance(tolerance.rtol, user.atol)
    if user.rtol is not None:
        tolerance = replace(tolerance, rtol=user.rtol)
    has_tolerance, has_gates = user.rtol is not None or user.atol is not None, user.gates != AccuracyGates()
    precision = None if user.sets_limits else _lowest_precision(plan, runtimes, is_optimized)
    gates = _BY_PRECISION[precision] if precision else user.gates
    if is_optimized and precision == "int8":
        gates = _OPTIMIZED_INT8
    if precision and not is_optimized:
        notes.append(f"A device may compute in {precision}, so an output beyond the tolerance may pass by the gates.")
    needs_tolerance = has_tolerance or not (has_gates or precision)
    return Criteria(
        tolerance,
        gates,
        user.top_k,
        needs_tolerance,
        needs_gates=has_gates,
        quantized={} if needs_tolerance else {each.name: each for each in plan.tensors if each.scale is not None},
        notes=notes,
    )


def _lowest_precision(plan: Plan, runtimes: Mapping[str, Runtime], is_optimized: bool) -> str | None:
    """The key of `_BY_PRECISION` for the pieces that round otherwise than the whole model does, if any may."""
    rounding = {name for name, runtime in runtimes.items() if is_optimized or not runtime.is_cpu}
    pieces = [subgraph for subgraph in plan.subgraphs if subgraph.device in rounding]
    if any(word in op for subgraph in pieces for op in subgraph.ops for word in _QUANTIZED):
        return "int8"
    ends = {name for subgraph in pieces for name in (*subgraph.input_names, *subgraph.output_names)}
    has_halves = any(each.dtype in _BY_DTYPE and each.name in ends for each in plan.tensors)
    narrows = any(short_name(runtimes[name].provider) not in _FULL_PRECISION for name in rounding)
    # The CPU may quantize this one's activations too.
    has_blocks = any(op.endswith("MatMulNBits") for subgraph in pieces for op in subgraph.ops)
    return "float16" if is_optimized or has_halves or narrows or has_blocks else None


def _default_tolerance(
    plan: Plan, runtimes: Mapping[str, Runtime], wanted: Mapping[str, Any]
) -> tuple[Tolerance, list[str]]:
    tolerance, notes = _SAME_KERNELS, []
    if plan.rewrites or any(runtime.fuser != "none" or not runtime.is_cpu for runtime in runtimes.values()):
        tolerance = _OTHER_KERNELS
    if plan.rewrites:
        notes.append(f"The plan has {len(plan.rewrites):,} rewritten part(s), which round differently.")
    approximation = max((rewrite.max_error or 0 for rewrite in plan.rewrites), default=0)
    if approximation:
        bound = _APPROXIMATION_MARGIN * approximation
        tolerance = tolerance.widened(Tolerance(bound, bound))
        notes.append(
            f"Some nodes are approximated, each to within {approximation:.3g}. "
            f"The default tolerance is {_APPROXIMATION_MARGIN} times that."
        )
    for dtype, loose in _BY_DTYPE.items():
        cuts = sorted({each.name for each in plan.tensors if each.role == "internal" and each.dtype == dtype})
        if cuts or any(isinstance(value, np.ndarray) and value.dtype.name == dtype for value in wanted.values()):
            tolerance = tolerance.widened(loose)
        if cuts and dtype == "float16":
            notes.append(
                f"The plan cuts at float16 ({listed(cuts, 3)}). The CPU provider computes in float32 between such "
                "operators, so a cut rounds, and overflows above 65504, where the whole model may not."
            )
    return tolerance, notes


def _are_alike_integers(got: Any, wanted: Any) -> bool:
    are_arrays = isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray)
    return are_arrays and (got.dtype, got.shape) == (wanted.dtype, wanted.shape) and wanted.dtype.kind in "iu"


def _dequantized(values: Any, tensor: PlannedTensor) -> Any:
    scale, zero = (np.asarray(each, np.float32) for each in (tensor.scale, tensor.zero_point or 0))
    axis = tensor.quantized_axis
    if axis is None or not values.ndim:
        return np.asarray((values - zero) * scale)
    return np.moveaxis((np.moveaxis(values, axis, -1) - zero) * scale, -1, axis)
