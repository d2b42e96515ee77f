"""Warnings and errors about what shape inference found wrong, or could not find."""

import re
from collections.abc import Iterable, Mapping, Sequence

from partita.basics.errors import InputError, listed, printable, quoted
from partita.modelgraph.graph import Graph, Node
from partita.modelgraph.model import ReadOptions


def shape_text(shape: Iterable[object]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "a scalar"


def brief(failure: str) -> str:
    """Shorten one of ONNX's error messages, by dropping its labels and source positions."""
    text = re.sub(r"\[\w+Error\]|\S+:\d+: \w+: (Assertion `.*?` failed: )?", "", failure.strip().partition("\n")[0])
    return printable(text.strip().rstrip(".")[:300])


def reading_warnings(nodes: Sequence[Node], failures: Mapping[str, str]) -> tuple[str, ...]:
    warnings = [
        f"Node {quoted(name)} doesn't fit its inputs, so onnxruntime may refuse the model: {brief(why)}."
        for name, why in list(failures.items())[:1]
    ]
    results = (tensor for node in nodes for tensor in node.results if tensor and tensor.kind == "tensor")
    if shapeless := [tensor.name for tensor in results if tensor.assumed_shape is None]:
        warnings.append(
            f"The shape of {listed(shapeless, 3)} can't be inferred, so the plan guesses the size. "
            "--shape sets an input's shape, and --tensor-type that of a custom operator's result."
        )
    return tuple(warnings)


def unfit_inputs_error(graph: Graph, name: str, failure: str, options: ReadOptions) -> InputError:
    """Return the error for shapes, dimensions or values under which the node `name` can't run."""
    node = next(node for node in graph.nodes if name in (node.name, *(member.name for member in node.members)))
    operands = (graph.tensors[tensor.name] for tensor in node.operands[:4] if tensor)
    shapes = ", ".join(shape_text(tensor.shape) for tensor in operands if tensor.shape is not None)
    field = "shape" if options.inputs["shape"] else "dim" if options.inputs["dim"] else "value"
    message = (
        f"The model can't run with this {field}: node {quoted(name)} ({printable(node.op)}) gets {printable(shapes)}. "
        f"{brief(failure)}. Give sizes that the model accepts."
    )
    return InputError(f"bad-{field}", message, field)
