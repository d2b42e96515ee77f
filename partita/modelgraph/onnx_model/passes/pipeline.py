"""The order of the passes.

A pass is a function from a `TypedModel` to a `TypedModel`. It leaves its argument as it is, since variants and
rewrites start from the same model again. Its docstring says what it requires and what it ensures.

Every pass requires and ensures what `ir.Graph` promises: nodes in topological order, unique names, and no Constant
nodes.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from partita.modelgraph.onnx_model.passes.cut_part import cut_part
from partita.modelgraph.onnx_model.passes.dequantize_last import dequantize_last
from partita.modelgraph.onnx_model.passes.fix_head_sizes import fix_head_sizes
from partita.modelgraph.onnx_model.passes.fix_inputs import fix_inputs
from partita.modelgraph.onnx_model.passes.inline_functions import inline_functions
from partita.modelgraph.onnx_model.passes.remove_unused import remove_unused
from partita.modelgraph.onnx_model.passes.simplify import simplify
from partita.modelgraph.onnx_model.passes.state_types import state_types
from partita.modelgraph.onnx_model.typed_model import TypedModel

Pass: TypeAlias = Callable[[TypedModel], TypedModel]

CLEANUP_PASSES: tuple[Pass, ...] = (
    remove_unused,
    simplify,
    dequantize_last,
)
"""These run again whenever rewrites have replaced nodes."""

READING_PASSES: tuple[Pass, ...] = (
    inline_functions,
    fix_inputs,
    state_types,
    cut_part,
    fix_head_sizes,
    *CLEANUP_PASSES,
)
"""These take a model from its file to the form that is planned. They run again for each variant."""


def run_passes(model: TypedModel, passes: Iterable[Pass]) -> TypedModel:
    for each in passes:
        model = each(model)
    return model
