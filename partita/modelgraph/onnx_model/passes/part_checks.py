"""Refuses the tensors at which a part of a model can't start or end."""

from collections.abc import Collection, Sequence

from partita.basics.errors import InputError, did_you_mean, listed, printable, quoted
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import nodes_between
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE
from partita.modelgraph.onnx_model.passes.remove_unused import remove_unused
from partita.modelgraph.onnx_model.passes.simplify import simplify
from partita.modelgraph.onnx_model.quantized_units import find_units
from partita.modelgraph.onnx_model.typed_model import TypedModel

_NAMES_COMPARED = 5000
"""How many names a wrong one is compared with. More would find a match in a larger model, and delay the error."""


def check_names(model: ir.Model, start: Sequence[str], end: Sequence[str]) -> None:
    """Refuse a name that is neither a node's result in the main graph nor, for a start, an input."""
    main, written = model.graph, {name for node in model.proto.graph.node for name in node.output}
    made = dict.fromkeys(name for node in main.nodes for name in node.outputs if name)
    for field, names in (("start", start), ("end", end)):
        for name in names:
            if name not in made and not (field == "start" and name in main.inputs):
                raise _refused(field, _why_not_made(main, name, field, [*main.inputs, *made]))
            # Whether a call is inlined depends on the devices, and `verify` cuts the model as it is written.
            if name in made and name not in written:
                message = f"Tensor {quoted(name)} is inside a function. Give one that its call reads or makes."
                raise _refused(field, message)
    for name in filter(start.__contains__, end):
        raise _refused("end", f"The part would start and end at {quoted(name)}. Give a later tensor as its end.")


def _why_not_made(main: ir.Graph, name: str, field: str, known: Sequence[str]) -> str:
    if name in main.inputs:
        return f"{quoted(name)} is an input of the model, so no part ends there. Give a tensor that a node makes."
    if name in main.constants:
        return _is_weight(name)
    for node in main.nodes:
        if node.name == name:
            made = listed([each for each in node.outputs if each], 3)
            read = listed([each for each in node.reads if each not in main.constants], 3) or "only weights"
            return f"{quoted(name)} is a node, and --{field} takes a tensor. That node reads {read}, and makes {made}."
        if any(name in ir.tensor_names(body) for body in node.bodies.values()):
            return (
                f"Tensor {quoted(name)} is inside node {quoted(node.name)} ({printable(node.op)}), which can't be "
                f"cut. Give a tensor that the node reads, or one that it makes: {listed(node.outputs, 3)}."
            )
    hint = did_you_mean(name, known[:_NAMES_COMPARED]) or " A viewer such as Netron shows the names."
    return f"The model has no tensor named {quoted(name)}.{hint}"


def part_outputs(main: ir.Graph, start: Sequence[str], end: Sequence[str]) -> list[str]:
    """Return the end tensors, or without any, the model's outputs that depend on a start tensor.

    It refuses an end that depends on no start, and a start that no output of the part depends on.
    """
    if not start:
        return list(end)
    reached = set(start)
    for node in main.nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
    for name in end:
        if name not in reached:
            message = f"The end {quoted(name)} doesn't depend on the start, {listed(start, 3)}."
            raise _refused("end", f"{message} Give a tensor that comes after the start, or start earlier.")
    outputs = list(end) or [name for name in main.outputs if name in reached and name not in start]
    read = {name for node in nodes_between(main, start, outputs) for name in node.reads}
    for name in start:
        if name not in read:
            why = ", except through a later start" * (len(start) > 1)
            message = f"No {'end' if end else 'output'} depends on the start {quoted(name)}{why}. Leave it out."
            raise _refused("start", message)
    return outputs


def check_types(model: TypedModel, names: Collection[str], field: str) -> None:
    """Refuse weights, and tensors whose type an input or an output can't declare."""
    for name in names:
        info = model.shapes.infos[name]
        if info.constant:
            raise _refused(field, _is_weight(name))
        if not info.is_typed:
            raise _refused(
                field,
                f"The type of {quoted(name)} can't be inferred, so the part can't {field} there. Give it, like "
                f"--tensor-type {quoted(name + '=float32[1x3]')}.",
            )
        if info.container and field == "start":
            message = f"{quoted(name)} is a sequence, a map or an optional. Start at a tensor before or after it."
            raise _refused(field, message)


def check_units(whole: TypedModel, part: ir.Graph, start: Collection[str]) -> None:
    """Refuse a cut that leaves the part some of a quantized unit, which a device would then have to run in floats."""
    if not any(node.op in DEQUANTIZE for node in whole.graph.nodes):
        return
    simplified, kept = simplify(remove_unused(whole)), {node.name for node in part.nodes}
    for unit in find_units(simplified.graph, simplified.opsets, simplified.shapes.infos).values():
        inside = f"is inside the quantized unit of node {quoted(unit.inner.name)}, which must stay whole."
        results = listed([node.outputs[0] for node in unit.after[-1:]])
        for node in unit.before if unit.inner.name in kept else ():
            if node.outputs[0] in start:
                raise _refused("start", f"Tensor {quoted(node.outputs[0])} {inside} Start at {quoted(node.inputs[0])}.")
        for node in unit.after:
            if node.inputs[0] in part.outputs:
                raise _refused("end", f"Tensor {quoted(node.inputs[0])} {inside} End at {results}.")
            if node.inputs[0] in start and node.op in ("Relu", "Clip"):
                raise _refused("start", f"Tensor {quoted(node.inputs[0])} {inside} Start at {results}.")


def _is_weight(name: str) -> str:
    return f"{quoted(name)} is a weight, or is computed from weights alone. Give a tensor that depends on an input."


def _refused(field: str, message: str) -> InputError:
    return InputError(f"bad-{field}", message, field)
