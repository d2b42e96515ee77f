"""Proves that each row of a graph's results depends on that row of its inputs alone, however many rows there are.

It is an abstract interpretation: one walk in topological order gives each tensor a role, from its writer's operator and
the roles of that node's inputs. A node that no case covers ends the proof, so it may refuse a row-wise graph, but never
accepts another. The time is linear in the nodes.

Shape inference does half of the work. A result must have the shape [rows, fixed sizes], which no sum, concatenation or
transposition along the rows has. What is left to rule out is operators that mix rows and keep that shape, such as a
Softmax along axis 0, and uses of the rows' number or positions as data.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto

from partita.basics.errors import printable
from partita.modelgraph.graph import Node, Tensor
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.rewrites.rule_types import NotCoveredError

ROWS = "masked rows"


class _Role(Enum):
    """How a tensor depends on the masked rows."""

    OUTSIDE = auto()
    """It doesn't depend on the rows at all."""
    COUNT = auto()
    """It has a fixed shape, and may hold the number of rows."""
    FILL = auto()
    """Its rows are all the same, whatever their number."""
    DATA = auto()
    """Each of its rows depends on that row of the inputs alone."""
    ROW_NUMBER = auto()
    """Every element of row i is i."""
    OWN_ROW = auto()
    """It holds indices for a ScatterND, by which row i writes to row i."""
    SHAPE_ONLY = auto()
    """Nothing is known of its values."""


_BROADCASTING = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Expand Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish
    Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh
    Where Xor""".split()  # noqa: SIM905
)
_RESHAPING = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
_PROVED_BY_SHAPE = _RESHAPING | {"ArgMax", "ArgMin", "Concat", "Transpose"}
_ALONG_AN_AXIS = frozenset({"GatherElements", "LayerNormalization", "LogSoftmax", "Softmax", "Split"})
# The input of each that gives only the size of its result.
_SIZED_BY = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Slice": 2}


def prove_row_wise(model: OnnxModel, data: Iterable[str], indices: Iterable[str], results: Iterable[str]) -> None:
    """Raise NotCoveredError unless the `results` are row-wise. `data` and `indices` have `ROWS` rows."""
    roles = dict.fromkeys(data, _Role.DATA) | dict.fromkeys(indices, _Role.SHAPE_ONLY)
    for node in [each for each in model.graph.nodes if roles.keys().isdisjoint(each.outputs)]:
        role = None if node.body or node.members else _role_of(node, roles, model)
        if role is None:
            raise NotCoveredError(f"the {printable(node.op)} between NonZero and ScatterND may mix the masked rows")
        roles |= dict.fromkeys(node.outputs, role)
    if any(roles.get(name) not in (_Role.DATA, _Role.FILL) for name in results):
        raise NotCoveredError("what is scattered depends on the order of the masked rows")


def _role_of(node: Node, roles: Mapping[str, _Role], model: OnnxModel) -> _Role | None:
    """Return the role of the node's results, or None if it may mix rows."""
    read = [roles.get(each.name, _Role.OUTSIDE) if each else _Role.OUTSIDE for each in node.operands]
    results = list(filter(None, node.results))
    if node.op == "Shape" or (_Role.COUNT in read and all(each.is_static for each in results)):
        return _Role.COUNT if node.op == "Shape" or {*read} <= {_Role.COUNT, _Role.OUTSIDE} else None
    if {*read} == {_Role.OUTSIDE}:
        return _Role.OUTSIDE
    if not all(map(_has_rows, results)):
        return None
    found = {role for position, role in enumerate(read) if (position, role) != (_SIZED_BY.get(node.op), _Role.COUNT)}
    found -= {_Role.OUTSIDE}
    if node.op == "Range":
        counts_up = _setting(node, 0, model) == 0 and _setting(node, 2, model) == 1
        return _Role.ROW_NUMBER if counts_up and results[0].dtype == "int64" else _Role.SHAPE_ONLY
    if node.op == "ScatterND":
        is_plain = node.attributes.get("reduction", "none") == "none" and {*read[::2]} <= {_Role.DATA, _Role.FILL}
        return _Role.DATA if is_plain and read[1] is _Role.OWN_ROW else None
    if not _keeps_rows_apart(node, model):
        return None
    if found <= {_Role.FILL, _Role.DATA}:
        return _Role.DATA if _Role.DATA in found else _Role.FILL
    return _role_from_row_numbers(node, read)


def _role_from_row_numbers(node: Node, read: list[_Role]) -> _Role | None:
    """Return the role of a result that is computed from row numbers.

    `x[:, k] = v` is exported as a ScatterND whose indices are a Range beside constants.
    """
    if _Role.DATA in read:
        return None
    if read[0] is _Role.ROW_NUMBER and (node.op in _RESHAPING or node.op == "Expand"):
        return _Role.ROW_NUMBER
    first = node.operands[0]
    if node.op == "Concat" and read[0] is _Role.ROW_NUMBER and {*read[1:]} == {_Role.FILL} and first and first.shape:
        is_first_coordinate = first.shape[-1] == 1 and node.attributes["axis"] in (-1, len(first.shape) - 1)
        return _Role.OWN_ROW if is_first_coordinate else _Role.SHAPE_ONLY
    return _Role.SHAPE_ONLY if node.op in _BROADCASTING else None


def _has_rows(tensor: Tensor | None) -> bool:
    shape = tensor.shape if tensor else None
    return shape is not None and shape[:1] == (ROWS,) and all(isinstance(size, int) for size in shape[1:])


def _is_vector(tensor: Tensor) -> bool:
    return tensor.is_static and len(tensor.shape or ()) == 1


def _keeps_rows_apart(node: Node, model: OnnxModel) -> bool:
    """Whether a node whose results have rows keeps them apart, and can't fail on rows outside the mask."""
    first, result = node.operands[0], next(filter(None, node.results))
    rank = len(first.shape or ()) if first else 0
    others = [each for each in node.operands[1:] if each]
    if node.op in _BROADCASTING:
        data = node.operands[:1] if node.op == "Expand" else node.operands
        may_divide_by_zero = node.op == "Div" and "float" not in (result.dtype or "")
        return not may_divide_by_zero and all(_broadcasts_by_row(each, result) for each in data if each)
    if node.op == "ConstantOfShape" or (node.op == "Gather" and _has_rows(others[0])):
        return node.op != "Gather" or not _has_rows(first)
    if not _has_rows(first):
        return False
    if node.op in _ALONG_AN_AXIS:
        fit = all(_has_rows(each) if node.op == "GatherElements" else _is_vector(each) for each in others)
        return fit and rank > 1 and node.attributes.get("axis") not in (0, -rank, None)
    if node.op == "Concat":
        return all(map(_has_rows, others)) and node.attributes["axis"] not in (0, -rank)
    if node.op == "Slice":
        # All of the rows, in their order.
        steps = _setting(node, 4, model) if node.operands[4:] else [1]
        return isinstance(steps, list) and min(steps) > 0
    if any(map(_has_rows, others)) and node.op != "Reshape":
        return False
    return _keeps_first_operands_rows_apart(node, rank, model)


def _keeps_first_operands_rows_apart(node: Node, rank: int, model: OnnxModel) -> bool:
    """Decide `_keeps_rows_apart` for a node whose first operand alone has rows."""
    if node.op == "CumSum":
        return _setting(node, 1, model) not in (None, 0, -rank, [0], [-rank])
    if node.op == "Pad":
        pads = _setting(node, 1, model)
        return isinstance(pads, list) and not node.operands[3:] and pads[0] == pads[rank] == 0
    if node.op in ("MatMul", "Gemm"):
        weight, *bias = filter(None, node.operands[1:])
        is_plain = weight.is_static and len(weight.shape or ()) <= 2 and not node.attributes.get("transA")
        return rank > 1 and is_plain and all(map(_is_vector, bias))
    return node.op in _PROVED_BY_SHAPE or node.op == "Gather" or node.op.startswith("Reduce")


def _broadcasts_by_row(operand: Tensor, result: Tensor) -> bool:
    """Whether broadcasting gives each row of the result its own row of the operand, or all of them the same."""
    shape, rank = operand.shape, len(result.shape or ())
    if _has_rows(operand):
        return len(shape or ()) == rank
    return shape is not None and operand.is_static and (len(shape) < rank or shape[0] == 1)


def _setting(node: Node, position: int, model: OnnxModel) -> object:
    tensor = node.operands[position]
    value = model.value_of(tensor.name) if tensor and tensor.constant else None
    return None if value is None else value.tolist()
