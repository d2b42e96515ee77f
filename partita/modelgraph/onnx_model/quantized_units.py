"""Finds DequantizeLinear -> operator -> QuantizeLinear, which integer hardware runs as one operator."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from partita.modelgraph.graph import Member, Node, Tensor
from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.planning_graph import Describer
from partita.modelgraph.onnx_model.program import Names, Program, Step, read_step
from partita.modelgraph.onnx_model.shapes.facts import Fact
from partita.modelgraph.onnx_model.signatures import data_positions
from partita.modelgraph.onnx_model.simplifier import renamed
from partita.modelgraph.onnx_model.work import accessed_bytes

TAKE_A_BIAS = ("Conv", "ConvTranspose", "Gemm", "LayerNormalization", "InstanceNormalization")
# Their integer kernels clamp as they requantize, so a Relu or a Clip before the QuantizeLinear costs them nothing.
_CLAMPING = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul")


@dataclass(frozen=True, slots=True)
class Unit:
    inner: Step
    before: tuple[Step, ...]
    """Each DequantizeLinear. Other units may have them too."""
    after: tuple[Step, ...]
    """Any Relu or Clip, then each QuantizeLinear."""

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.before, self.inner, *self.after)

    @property
    def reads(self) -> tuple[str, ...]:
        """From outside it."""
        made = {name for step in self.steps for name in step.outputs}
        return tuple(dict.fromkeys(name for step in self.steps for name in step.reads if name not in made))


class Quantization:
    """A program's units, and the steps that remain to be planned beside them."""

    def __init__(self, program: Program, facts: Mapping[str, Fact]) -> None:
        self._program = program
        self._facts = facts
        self.units: dict[str, Unit] = {}
        self.planned = steps = program.main.steps
        converters = [step for step in steps if step.op in QUANTIZE + DEQUANTIZE and self._is_static(step)]
        if not converters:
            return
        self._writers = {step.outputs[0]: step for step in converters}
        self._readers: dict[str, list[Step]] = {}
        for step in steps:
            for name in step.reads:
                self._readers.setdefault(name, []).append(step)
        self._outputs = frozenset(program.main.outputs)
        self.units = {step.name: unit for step in steps if (unit := self._unit(step))}
        self.planned = self._still_needed(steps)

    def _is_static(self, step: Step) -> bool:
        is_whole = len(step.inputs) >= 2 and all(step.inputs[:2]) and len(step.outputs) == 1
        return is_whole and all(self._facts[name].constant for name in step.inputs[1:] if name)

    def _unit(self, step: Step) -> Unit | None:
        is_weight = all(self._facts[name].constant for name in step.outputs if name)
        if step.bodies or step.op in QUANTIZE + DEQUANTIZE or is_weight:
            return None
        data = data_positions(step, self._program.opsets)
        before: dict[Step, None] = {}
        for position, name in enumerate(step.inputs):
            if (source := self._writer(name, DEQUANTIZE)) is not None:
                before[source] = None
            elif name and self._facts[name].dtype in FLOATS:
                is_setting = (data is not None and position not in data) or (position == 2 and step.op in TAKE_A_BIAS)
                if not (is_setting and self._facts[name].constant):
                    return None
        after: list[Step] = []
        for name in filter(None, step.outputs):
            readers = self._readers.get(name, [])
            if self._facts[name].dtype and self._facts[name].dtype not in FLOATS:
                continue
            if step.op in _CLAMPING and name not in self._outputs and len(readers) == 1 and self._clamps(readers[0]):
                after += readers
                (name,) = readers[0].outputs
                readers = self._readers.get(name, [])
            if name in self._outputs or not all(self._writer(reader.outputs[0], QUANTIZE) for reader in readers):
                return None
            after += readers
        # Without a float result, an ArgMax or a comparison still reads integers; a Shape reads no data at all.
        return Unit(step, tuple(before), tuple(after)) if before else None

    def _clamps(self, step: Step) -> bool:
        has_fixed_bounds = all(self._facts[name].constant for name in step.inputs[1:] if name)
        return step.op in ("Relu", "Clip") and len(step.outputs) == 1 and has_fixed_bounds

    def _writer(self, name: str, ops: Sequence[str]) -> Step | None:
        step = self._writers.get(name)
        return step if step and step.op in ops else None

    def _still_needed(self, steps: list[Step]) -> list[Step]:
        absorbed = {step for unit in self.units.values() for step in unit.after}
        needed, kept = set(self._outputs), []
        for step in reversed(steps):
            if unit := self.units.get(step.name):
                needed.update(unit.reads)
                kept.append(step)
            elif step not in absorbed and not needed.isdisjoint(step.outputs):
                needed.update(step.reads)
                kept.append(step)
        return kept[::-1]


def unit_node(unit: Unit, describer: Describer) -> Node:
    """The inner operator, as if it read and wrote the integer tensors itself."""
    node = describer.node(unit.inner)
    through = {step.outputs[0]: describer.tensor(step.inputs[0]) for step in unit.before}
    for step in reversed(unit.after):
        through[step.inputs[0]] = through.get(step.outputs[0]) or describer.tensor(step.outputs[0])
    made = (*node.outputs, *(step.outputs[0] for step in unit.after))

    def integers(tensors: Iterable[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(tensor and through.get(tensor.name, tensor) for tensor in tensors)

    operands, results = integers(node.operands), integers(node.results)
    reads = [describer.tensor(name) for name in unit.reads]
    float_bias = node.op in TAKE_A_BIAS and len(operands) > 2 and operands[2] == node.operands[2]
    return replace(
        node,
        inputs=tuple(tensor.name for tensor in reads if not tensor.constant),
        outputs=tuple(name for name in made if name not in through),
        weights=tuple(tensor.name for tensor in reads if tensor.constant),
        operands=operands,
        results=results,
        data_operands=tuple(position for position in node.data_operands if position != 2 or not float_bias),
        accessed_bytes=accessed_bytes(node.op, operands, results, node.attributes),
        members=tuple(Member(step.name, step.op) for step in unit.steps),
        origins=tuple(dict.fromkeys(name for step in unit.steps for name in step.origins or (step.name,))),
    )


def without_repeats(
    steps: Iterable[Step], units: Iterable[Unit], given: Collection[str], names: Names
) -> tuple[list[Step], dict[str, str]]:
    """A piece's steps, with those that units share written once, and the tensors that had to be renamed.

    A piece can be `given` a float tensor, as an input or a weight, and also hold a unit that dequantizes the same
    tensor itself. The unit's own copy then gets another name.
    """
    members = {step.name: step for unit in units for step in unit.steps}
    renames = {name: names.fresh(name) for step in members.values() for name in step.outputs if name in given}
    unique = list({step.name: step for step in steps}.values())
    for position, step in enumerate(unique if renames else ()):
        if step.name in members and not renames.keys().isdisjoint((*step.reads, *step.outputs)):
            unique[position] = read_step(renamed(step.proto, renames), step.name)
    return unique, renames
