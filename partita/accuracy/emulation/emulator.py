"""Runs a model on the CPU, with some of its nodes computed as a device that narrows numbers would."""

import copy
import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from partita.accuracy.emulation.caches import Checkpoints, Key, Weights, digest_of
from partita.accuracy.emulation.fusions import find_fusions
from partita.accuracy.emulation.modes import Mode, node_modes
from partita.accuracy.emulation.node_sessions import NodeSession, as_declared, widened
from partita.accuracy.emulation.operators import SELECTING, narrowed_reads
from partita.accuracy.emulation.rounding import Precision
from partita.accuracy.emulation.steps import Step, shared_with
from partita.accuracy.emulation.survey import Survey, noise_ratio
from partita.basics.errors import quoted
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.rewrites.rescaling.ranges import Range
from partita.runtime.reference import ReferenceModel, SessionError

Narrowed: TypeAlias = Mapping[str, Sequence[str]]
"""The planning nodes that are on a device which narrows, each with that device's `computes_in`."""

MAX_BYTES = 5 << 28
"""What an emulator may keep between runs. With less, runs read more weights from disk and repeat more nodes."""
_CHECKPOINT_SHARE = 0.2
_CHECKPOINTS = 16
"""How many a run leaves. More would let the next run resume later, and fill the budget sooner."""
_KNOWN_STEPS = 2
"""For how many runs the steps are kept. Each sample takes the same two, and trials seldom repeat."""


class Emulator:
    """Runs a model node by node, so that any node can narrow in any run, and nothing is loaded again for that.

    Beyond `max_bytes`, it needs memory only for the live tensors and one node's weights. It writes no file.
    Its methods raise `SessionError` if onnxruntime can't run a node.
    """

    def __init__(self, model: OnnxModel, max_bytes: int = MAX_BYTES) -> None:
        self._model = model
        self._infos = model.ir.shapes.infos
        self._nodes = model.graph.nodes
        sessions: dict[object, ReferenceModel] = {}
        self._sessions = [NodeSession(model, node, sessions) for node in self._nodes]
        # A quantized unit reads and writes integers of 16 bits at most.
        self._narrowed_reads = [
            set() if node.members else narrowed_reads(model.ir.nodes_by_name[node.name], model.ir.opsets, self._infos)
            for node in self._nodes
        ]
        self._fusions = list(find_fusions(model.ir.graph, self._infos))
        self._exponentials = {node.name for node in self._nodes if node.op == "Exp"}
        self._writers = {name: position for position, node in enumerate(self._nodes) for name in node.outputs}
        last_use = self._writers | {name: at for at, node in enumerate(self._nodes) for name in node.inputs}
        self._dead: list[list[str]] = [[] for _ in self._nodes]
        for name, position in last_use.items():
            self._dead[position].append(name)
        self._weights = Weights(model, int(max_bytes * (1 - _CHECKPOINT_SHARE)))
        self._checkpoints = Checkpoints(int(max_bytes * _CHECKPOINT_SHARE))
        self._exact = [Step(session, self._weights, None, {}, {}) for session in self._sessions]
        self._known_steps: deque[tuple[Narrowed, float, list[Step]]] = deque(maxlen=_KNOWN_STEPS)

    def run(
        self,
        feeds: Mapping[str, Any],
        narrowed: Narrowed = MappingProxyType({}),
        watch: Collection[str] = (),
        headroom: float = 1.0,
    ) -> dict[str, Any]:
        """Return the model's outputs and the watched tensors. With no node narrowed, they are the reference.

        Floats overflow at their type's largest value divided by `headroom`. The run resumes from the last checkpoint
        up to which an earlier one had the same feeds and narrowed the same nodes.
        """
        steps = self._steps(narrowed, headroom)
        wanted = dict.fromkeys((*self._model.graph.outputs, *watch))
        values = self._inputs(feeds)
        keys = self._checkpoint_keys(values, frozenset(wanted), [step.mode for step in steps]) if narrowed else {}
        start = 0
        for position in reversed(keys):
            if (found := self._checkpoints.find(keys[position])) is not None:
                start, values = position, values | found
                break
        for position in range(start, len(self._nodes)):
            if position > start and position in keys:
                self._checkpoints.add(keys[position], {k: v for k, v in values.items() if k in self._writers})
            values |= steps[position].run(values)
            self._drop_dead(position, values, wanted)
        return {name: self._result(name, values) for name in wanted}

    def run_twice(
        self, feeds: Mapping[str, Any], other_feeds: Mapping[str, Any], narrowed: Narrowed, headroom: float
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what `run` gives for `feeds` without headroom, and for `other_feeds` with it.

        The two go side by side, and the second computes only what may differ. So with equal feeds, and values far
        from overflow, it takes little longer than one run. A mask makes them differ only as far as its Softmax.
        """
        wanted, values = dict.fromkeys(self._model.graph.outputs), self._inputs(feeds)
        others = shared_with(values, self._inputs(other_feeds))
        pairs = zip(self._steps(narrowed, 1.0), self._steps(narrowed, headroom), strict=True)
        for position, (step, other_step) in enumerate(pairs):
            operands = step.operands(values)
            results = step.results(operands)
            others |= other_step.following(others, values, operands, results)
            values |= results
            self._drop_dead(position, values, wanted)
            self._drop_dead(position, others, wanted)
        first, second = ({name: self._result(name, each) for name in wanted} for each in (values, others))
        return first, second

    def survey(self, feeds: Mapping[str, Any], narrowed: Narrowed) -> Survey:
        """Measure each tensor of the reference, and the error that each of the nodes would add if it alone narrowed."""
        modes, values, survey = self._modes(narrowed, 1.0), self._inputs(feeds), Survey()
        exact = [None] * len(modes)
        survey.ranges.update((name, Range.of(value)) for name, value in values.items() if _is_float(value))
        for position, (node, mode) in enumerate(zip(self._nodes, modes, strict=True)):
            wanted = self._exact[position].run(values)
            survey.ranges.update((name, Range.of(value)) for name, value in wanted.items() if _is_float(value))
            if node.name in narrowed:
                try:
                    got = self._step(position, mode, exact).run(values)
                    survey.errors[node.name] = max(map(noise_ratio, got.values(), wanted.values()), default=0.0)
                except SessionError:
                    survey.errors[node.name] = math.inf
            values |= wanted
            self._drop_dead(position, values, ())
        return survey

    def _steps(self, narrowed: Narrowed, headroom: float) -> list[Step]:
        if not narrowed:
            return self._exact
        for known, known_headroom, steps in self._known_steps:
            if known_headroom == headroom and known == narrowed:
                return steps
        modes = self._modes(narrowed, headroom)
        steps = [self._step(position, mode, modes) for position, mode in enumerate(modes)]
        self._known_steps.append((dict(narrowed), headroom, steps))
        return steps

    def _modes(self, narrowed: Narrowed, headroom: float) -> list[Mode | None]:
        """Return each node's mode, or None where it is computed as on the CPU."""
        kinds = {types: Precision.of(types, headroom) for types in set(map(tuple, narrowed.values()))}
        precisions = {name: kinds[tuple(types)] for name, types in narrowed.items() if types}
        precisions |= {name: precisions[name].of_exponential() for name in self._exponentials & precisions.keys()}
        modes = node_modes(precisions, self._fusions)
        return [modes.get(node.name) for node in self._nodes]

    def _inputs(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for name in self._model.ir.variable_inputs:
            if name not in feeds and not self._infos[name].container:
                raise SessionError(f"The input {quoted(name)} is missing.")
            values[name] = widened(feeds.get(name))
        return values

    def _checkpoint_keys(
        self, inputs: Mapping[str, Any], wanted: frozenset[str], modes: Sequence[Mode | None]
    ) -> dict[int, Key]:
        """Return the key of each checkpoint, by the position of the node after it."""
        step, digest = max(1, math.ceil(len(modes) / _CHECKPOINTS)), digest_of(inputs)
        return {position: (digest, wanted, *modes[:position]) for position in range(step, len(modes), step)}

    def _step(self, position: int, mode: Mode | None, modes: Sequence[Mode | None]) -> Step:
        """`modes` are those in which the node's operands are computed."""
        if mode is None:
            return self._exact[position]
        node, precision = self._nodes[position], mode.precision
        reads = {name: precision for name in self._narrowed_reads[position] if not self._is_done(name, mode, modes)}
        writes = {name: precision for name in node.outputs if name not in mode.wide}
        if node.op in SELECTING:
            reads, writes = {}, writes if reads else {}
        return Step(self._sessions[position], self._weights, mode, reads, writes)

    def _is_done(self, tensor: str, reader: Mode, modes: Sequence[Mode | None]) -> bool:
        """Whether a node in this mode takes the tensor as it is."""
        if tensor in reader.wide:
            return True
        writer = modes[self._writers[tensor]] if tensor in self._writers else None
        return writer is not None and writer.precision == reader.precision and tensor not in writer.wide

    def _drop_dead(self, position: int, values: dict[str, Any], wanted: Collection[str]) -> None:
        for name in self._dead[position]:
            if name not in wanted:
                del values[name]

    def _result(self, name: str, values: Mapping[str, Any]) -> Any:
        """A copy, since a checkpoint or the weights may hold the value too."""
        value = values[name] if name in values else self._weights.get(name)
        return as_declared(copy.deepcopy(value), self._infos[name])


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
