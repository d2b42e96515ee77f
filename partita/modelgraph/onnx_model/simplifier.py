"""Simplifies the main graph during inference: folds what became constant, inlines decided Ifs, drops the unused."""

from collections.abc import Mapping, Sequence

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from partita.modelgraph.onnx_model.dtypes import FLOATS
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.modelgraph.onnx_model.program import (
    Body,
    Constant,
    Names,
    Program,
    Step,
    graphs_of,
    read_step,
    tensor_names,
)
from partita.modelgraph.onnx_model.shapes.body_inference import chosen_branch
from partita.modelgraph.onnx_model.shapes.facts import Fact, constant_fact
from partita.modelgraph.onnx_model.shapes.inference import Inference
from partita.modelgraph.onnx_model.shapes.scope import Scope


def without_unused(program: Program) -> Program:
    main = program.main
    needed, kept, removed = set(main.outputs), [], dict[str, str]()
    for step in reversed(main.steps):
        if needed.isdisjoint(step.outputs):
            removed |= dict.fromkeys(step.origins or (step.name,), "unused")
        else:
            needed.update(step.reads)
            kept.append(step)
    constants = {name: constant for name, constant in main.constants.items() if name in needed}
    return program.with_steps(kept[::-1], constants, dict(reversed(removed.items())))


def simplify(inference: Inference, inputs: Mapping[str, Fact], fold: bool) -> tuple[Program, Scope]:
    """The program and its facts.

    Without `fold`, only what rewrites made is folded, and what hides a weight or a quantized unit from the devices.
    """
    program, scope = _simplified(inference, inputs, fold, set())
    if not scope.failures or not (fold or any(step.origins for step in inference.program.main.steps)):
        return program, scope
    # onnxruntime loads a node that ONNX's inference refuses only while that can't see its operands.
    hidden: set[str] = set()
    for step in reversed(inference.program.main.steps):
        if step.name in scope.failures or not hidden.isdisjoint(step.outputs):
            hidden.update(step.reads)
    return _simplified(inference, inputs, fold, hidden)


def _simplified(
    inference: Inference, inputs: Mapping[str, Fact], fold: bool, hidden: set[str]
) -> tuple[Program, Scope]:
    program = inference.program
    main = program.main
    constants, removed, kept = dict(main.constants), dict[str, str](), []
    scope = inference.enter(main, program.opsets, {n: fact for n, fact in inputs.items() if n not in constants})
    inliner = None
    computed = {name for name in main.inputs if name in constants}
    parameters, outputs = _quantization_parameters(main.steps), frozenset(main.outputs)
    aliases, quantized, inlined, from_weights = dict[str, str](), set[str](), set[str](), set[str]()
    pending = main.steps[::-1]
    while pending:
        step = pending.pop()
        if aliases and not aliases.keys().isdisjoint(step.reads):
            step = read_step(renamed(step.proto, aliases), step.name, step.origins)
        step = _as_cast(step, scope, from_weights)
        if all(scope.facts[name].constant or name in from_weights for name in step.reads):
            from_weights.update(step.outputs)
        if (
            _is_idle_copy(step, scope, (quantized, from_weights), step.name in inlined)
            and step.outputs[0] not in outputs
        ):
            aliases[step.outputs[0]] = step.inputs[0]
            removed |= dict.fromkeys(step.origins or (step.name,), "folded")
            continue
        if step.op in QUANTIZE:
            quantized.update(step.outputs)
        foldable = (fold or bool(step.origins)) and hidden.isdisjoint(step.outputs)
        if foldable and (branch := _decided_branch(step, scope)):
            inliner = inliner or _Inliner(program)
            steps, own_constants = inliner.inline(step, branch)
            constants |= own_constants
            scope.facts |= {name: constant_fact(value, program.store) for name, value in own_constants.items()}
            parameters |= _quantization_parameters(steps)
            inlined.update(inner.name for inner in steps)
            pending += reversed(steps)
            removed |= dict.fromkeys(step.origins or (step.name,), "inlined")
            continue
        inference.visit(step, scope)
        is_parameter = not parameters.isdisjoint(step.outputs) and all(scope.facts[n].constant for n in step.reads)
        if (is_parameter or (foldable and _is_shape_arithmetic(step, scope, computed))) and _is_known(step, scope):
            for name in filter(None, step.outputs):
                fact = scope.facts[name] = scope.facts[name]._replace(constant=True)
                assert fact.value is not None
                constants[name] = numpy_helper.from_array(fact.value, name)
                computed.add(name)
            removed |= dict.fromkeys(step.origins or (step.name,), "folded")
        else:
            kept.append(step)
    simplified = without_unused(program.with_steps(kept, constants, removed))
    scope.body = simplified.main
    return simplified, scope


def _as_cast(step: Step, scope: Scope, from_weights: set[str]) -> Step:
    """A CastLike reads only the type of its second operand, so that of a weight is a weight too."""
    if step.op != "CastLike" or len(step.inputs) != 2 or not all(step.inputs):
        return step
    source, like = (scope.facts[name] for name in step.inputs)
    if not (source.constant or step.inputs[0] in from_weights) or like.constant or like.container or not like.dtype:
        return step
    node = helper.make_node("Cast", step.inputs[:1], step.outputs, to=like.dtype)
    node.attribute.extend(step.proto.attribute)
    return read_step(node, step.name, step.origins)


def _decided_branch(step: Step, scope: Scope) -> Body | None:
    if step.op != "If" or len(step.inputs) != 1 or not step.inputs[0]:
        return None
    branch = step.bodies.get(chosen_branch(scope.facts[step.inputs[0]]) or "")
    return branch if branch and not branch.inputs and len(branch.outputs) == len(step.outputs) else None


def _is_shape_arithmetic(step: Step, scope: Scope, computed: set[str]) -> bool:
    """Arithmetic on float weights alone is the model's own business."""
    results = (scope.facts[name] for name in step.outputs if name)
    return bool(step.origins) or not computed.isdisjoint(step.reads) or all(f.dtype not in FLOATS for f in results)


def _is_known(step: Step, scope: Scope) -> bool:
    is_plain = not step.bodies and step not in scope.inner
    return is_plain and all(scope.facts[name].numbers is not None for name in step.outputs if name)


def _is_idle_copy(step: Step, scope: Scope, habitual: Sequence[set[str]], is_inlined: bool) -> bool:
    """Copies that only an exporter's habits, or a branch's need for a result of its own, account for.

    PyTorch writes an Identity for each weight that equals another, and a Cast after each QuantizeLinear.
    """
    if step.op not in ("Identity", "Cast") or not len(step.reads) == len(step.inputs) == len(step.outputs) == 1:
        return False
    source = scope.facts[step.inputs[0]]
    is_habit = source.constant or any(step.inputs[0] in names for names in habitual)
    if step.op == "Identity":
        return is_habit or is_inlined
    return is_habit and step.attribute("to") == source.dtype


def _quantization_parameters(steps: Sequence[Step]) -> set[str]:
    """Scales and zero points, and all that they are computed from."""
    found: set[str] = set()
    for step in reversed(steps):
        if step.op in QUANTIZE + DEQUANTIZE:
            found.update(filter(None, step.inputs[1:]))
        elif found and not found.isdisjoint(step.outputs):
            found.update(step.reads)
    return found


class _Inliner:
    """Moves a branch's nodes to the main graph. They keep their names, unless another graph has those too."""

    def __init__(self, program: Program) -> None:
        main = program.main
        self._declared = main.declared
        self._nodes = Names([*(step.name for step in main.steps), *program.removed])
        self._tensors = Names(tensor_names(main))
        self._uses: dict[str, int] = {}
        for name in tensor_names(main):
            self._uses[name] = self._uses.get(name, 0) + 1

    def inline(self, step: Step, branch: Body) -> tuple[list[Step], dict[str, Constant]]:
        made = dict.fromkeys(name for inner in branch.steps for name in inner.outputs if name)
        renames = {name: self._tensors.fresh(name) for name in (*branch.constants, *made) if self._uses.get(name) != 1}
        copies = []
        for inner, outer in zip(branch.outputs, step.outputs, strict=True):
            if outer and inner in made:
                renames[inner] = outer
                del made[inner]
            elif outer:
                copies.append((inner, outer))
        nodes = [(renamed(inner.proto, renames), inner.name) for inner in branch.steps]
        nodes += [(helper.make_node("Identity", [renames.get(a, a)], [b]), f"{step.name}_output") for a, b in copies]
        for name, proto in branch.declared.items():
            if name not in branch.captures:
                self._declared.setdefault(renames.get(name, name), proto)
        steps = [read_step(node, self._nodes.fresh(name), step.origins) for node, name in nodes]
        return steps, {renames.get(name, name): constant for name, constant in branch.constants.items()}


def renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """A copy with other tensor names, in its bodies too."""
    copy = NodeProto()
    copy.CopyFrom(node)
    _rename_node(copy, names)
    return copy


def _rename_node(node: NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for graph in graphs_of(node):
        rename_in(graph, names)


def rename_in(graph: GraphProto, names: Mapping[str, str]) -> None:
    # A local name that shadows a renamed one is renamed with it, and so still shadows it.
    values: list[ValueInfoProto | TensorProto] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for value in values + [tensor.values for tensor in graph.sparse_initializer]:
        if value.name in names:
            value.name = names[value.name]
    for node in graph.node:
        _rename_node(node, names)
