"""Rewrites the operator inside a quantized unit, for a device that takes the new nodes as floats or as integers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum, auto

from partita.modelgraph.graph import Member, Node, Tensor
from partita.modelgraph.model import Target
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.rewrites.excerpt import Array, Excerpt, is_small
from partita.rewrites.expansion import Expansion
from partita.rewrites.forms.search import SupportCheck
from partita.rewrites.requantizer import requantized
from partita.rewrites.rewriter import NEEDS_APPROXIMATION, Rewriter
from partita.rewrites.rule import RewriteRule
from partita.rewrites.rule_types import NotCoveredError

_WIDER = {"int8": "int16", "uint8": "uint16"}
_OPSET_WITH_16_BITS = 21


class _Preference(IntEnum):
    """The types that the tensors between the new nodes can have, best first."""

    EXACT_INTEGERS = auto()
    FLOATS = auto()
    APPROXIMATE_INTEGERS = auto()
    FLOATS_CONVERTED_ELSEWHERE = auto()
    """The device lacks QuantizeLinear or DequantizeLinear, so another device runs those."""


class UnitRewriter:
    """Rewrites the quantized units of one model for one device."""

    def __init__(
        self, rules: Sequence[RewriteRule], approximate: bool, refusal_of: SupportCheck, target: Target
    ) -> None:
        self._rules, self._approximate, self._refusal_of, self._target = rules, approximate, refusal_of, target
        self._rewriters: dict[str | None, Rewriter] = {}

    def expand(self, model: OnnxModel, unit: Node) -> tuple[Excerpt, Expansion]:
        """Return the unit's operator as an excerpt, and its best form. Raises NotCoveredError."""
        excerpt = _inner_excerpt(model, unit)
        found, reason = dict[_Preference, Expansion](), ""
        for dtype in _working_types(model, unit):
            try:
                expansion = requantized(excerpt, self._rewriter(dtype).expand(excerpt), dtype)
                if expansion.max_error and not self._approximate:
                    raise NotCoveredError(NEEDS_APPROXIMATION)
            except NotCoveredError as error:
                reason = reason if reason == NEEDS_APPROXIMATION else str(error)
                continue
            found.setdefault(
                _Preference.APPROXIMATE_INTEGERS if expansion.max_error else _Preference.EXACT_INTEGERS, expansion
            )
        with suppress(NotCoveredError):
            rank = _Preference.FLOATS if self._takes_conversions(unit) else _Preference.FLOATS_CONVERTED_ELSEWHERE
            found[rank] = self._rewriter(None).expand(excerpt)
        if not found:
            raise NotCoveredError(reason or "it has no integer input")
        return excerpt, found[min(found)]

    def _rewriter(self, dtype: str | None) -> Rewriter:
        """Return a rewriter that asks about each new node as a unit of that type, or as floats for None."""
        if dtype not in self._rewriters:
            refusal_of = self._refusal_of if dtype is None else lambda node: self._refusal_of(_as_unit(node, dtype))
            self._rewriters[dtype] = Rewriter(self._rules, self._approximate, refusal_of, self._target)
        return self._rewriters[dtype]

    def _takes_conversions(self, unit: Node) -> bool:
        """Whether the device takes the unit's conversions as nodes of their own."""
        integers = next(tensor for tensor in unit.operands if tensor)
        floats = replace(integers, dtype="float32")
        ends = {**dict.fromkeys(DEQUANTIZE, (integers, floats)), **dict.fromkeys(QUANTIZE, (floats, integers))}
        return not any(
            self._refusal_of(Node("", op, (), (), operands=ends[op][:1], results=ends[op][1:], data_operands=(0,)))
            for op in {member.op for member in unit.members} & ends.keys()
        )


def _inner_excerpt(model: OnnxModel, unit: Node) -> Excerpt:
    """Return the unit's operator as an excerpt that hides the values of its large quantized weights.

    Rules then rearrange those weights with nodes, which keeps them quantized.
    """
    proto = model.node_proto(unit.name)
    pairs = zip(proto.input, unit.operands, strict=True)
    hidden = {name for name, tensor in pairs if tensor and tensor.name != name}

    def value_of(name: str) -> Array | None:
        return None if name in hidden and not is_small(model.graph.tensors[name]) else model.value_of(name)

    return Excerpt(model, [unit], set(proto.output), value_of)


def _working_types(model: OnnxModel, unit: Node) -> list[str]:
    """Return the integer types to try for the tensors between the new nodes, widest first."""
    own = next((t.dtype for t in unit.operands if t and not t.constant and t.scale is not None and t.dtype), None)
    has_16_bits = model.ir.opsets.get("", 0) >= _OPSET_WITH_16_BITS or any(
        each.op == DEQUANTIZE[1] for each in unit.members
    )
    return [dtype for dtype in (_WIDER.get(own or "") if has_16_bits else None, own) if dtype]


def _as_unit(node: Node, dtype: str) -> Node:
    """Return the node as a device would see it if it were a quantized unit of that type."""

    def integer(tensor: Tensor | None) -> Tensor | None:
        return replace(tensor, dtype=dtype) if tensor and "float" in (tensor.dtype or "") else tensor

    operands = tuple(integer(each) if at in node.data_operands else each for at, each in enumerate(node.operands))
    members = (Member(node.name, node.op),)
    return replace(node, operands=operands, results=tuple(map(integer, node.results)), members=members)
