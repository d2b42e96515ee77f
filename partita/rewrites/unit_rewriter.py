"""Rewrites the operator inside a quantized unit, for a device that takes the new nodes as floats or as integers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from partita.modelgraph.graph import Member, Node, Tensor
from partita.modelgraph.model import Target
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.rewrites.excerpt import Array, Excerpt, is_small
from partita.rewrites.expansion import Expansion
from partita.rewrites.requantizer import requantized
from partita.rewrites.rewriter import NEEDS_APPROXIMATION, Judge, Rewriter
from partita.rewrites.rule import RewriteRule
from partita.rewrites.rule_types import NotCoveredError

_WIDER = {"int8": "int16", "uint8": "uint16"}
_FIRST_16_BITS = 21


class UnitRewriter:
    """For one model and one device."""

    def __init__(self, rules: Sequence[RewriteRule], approximate: bool, judge: Judge, target: Target) -> None:
        self._rules, self._approximate, self._judge, self._target = rules, approximate, judge, target
        self._rewriters: dict[str | None, Rewriter] = {}

    def expand(self, model: OnnxModel, unit: Node) -> tuple[Excerpt, Expansion]:
        """In order: exact integers, floats where the device can convert, approximate integers, and other floats."""
        excerpt = _inner(model, unit)
        found, reason = dict[int, Expansion](), ""
        for dtype in _working_types(model, unit):
            try:
                expansion = requantized(excerpt, self._rewriter(dtype).expand(excerpt), dtype)
                if expansion.max_error and not self._approximate:
                    raise NotCoveredError(NEEDS_APPROXIMATION)
            except NotCoveredError as error:
                reason = reason if reason == NEEDS_APPROXIMATION else str(error)
                continue
            found.setdefault(2 if expansion.max_error else 0, expansion)
        with suppress(NotCoveredError):
            found[1 if self._converts(unit) else 3] = self._rewriter(None).expand(excerpt)
        if not found:
            raise NotCoveredError(reason or "it has no integer input")
        return excerpt, found[min(found)]

    def _rewriter(self, dtype: str | None) -> Rewriter:
        """One that judges each new node as a unit of that type."""
        if dtype not in self._rewriters:
            judge = self._judge if dtype is None else lambda node: self._judge(_as_unit(node, dtype))
            self._rewriters[dtype] = Rewriter(self._rules, self._approximate, judge, self._target)
        return self._rewriters[dtype]

    def _converts(self, unit: Node) -> bool:
        """Whether the device takes the unit's conversions as nodes of their own."""
        integers = next(tensor for tensor in unit.operands if tensor)
        floats = replace(integers, dtype="float32")
        ends = {**dict.fromkeys(DEQUANTIZE, (integers, floats)), **dict.fromkeys(QUANTIZE, (floats, integers))}
        return not any(
            self._judge(Node("", op, (), (), operands=ends[op][:1], results=ends[op][1:], data_operands=(0,)))
            for op in {member.op for member in unit.members} & ends.keys()
        )


def _inner(model: OnnxModel, unit: Node) -> Excerpt:
    """Rules get no values of its large quantized weights, so they rearrange those with nodes, which keeps them so."""
    proto = model.node_proto(unit.name)
    pairs = zip(proto.input, unit.operands, strict=True)
    hidden = {name for name, tensor in pairs if tensor and tensor.name != name}

    def value_of(name: str) -> Array | None:
        return None if name in hidden and not is_small(model.graph.tensors[name]) else model.value_of(name)

    return Excerpt(model, [unit], set(proto.output), value_of)


def _working_types(model: OnnxModel, unit: Node) -> list[str]:
    """For the tensors between the new nodes, widest first."""
    own = next((t.dtype for t in unit.operands if t and not t.constant and t.scale is not None and t.dtype), None)
    has_16_bits = model.ir.opsets.get("", 0) >= _FIRST_16_BITS or any(each.op == DEQUANTIZE[1] for each in unit.members)
    return [dtype for dtype in (_WIDER.get(own or "") if has_16_bits else None, own) if dtype]


def _as_unit(node: Node, dtype: str) -> Node:
    def integer(tensor: Tensor | None) -> Tensor | None:
        return replace(tensor, dtype=dtype) if tensor and "float" in (tensor.dtype or "") else tensor

    operands = tuple(integer(each) if at in node.data_operands else each for at, each in enumerate(node.operands))
    members = (Member(node.name, node.op),)
    return replace(node, operands=operands, results=tuple(map(integer, node.results)), members=members)
