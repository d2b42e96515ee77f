"""Gives a body's tensors other names than the graphs around it have.

ONNX lets a body reuse the name of a tensor that is made later. Cuts reorder nodes and inlining renames them, after
which that body would fail the checker, or read its own tensor in place of the one that it captures.
"""

from collections.abc import Sequence

from onnx import GraphProto, NodeProto

from partita.modelgraph.onnx_model.program import Names, Program, graphs_of, read_step, tensor_names
from partita.modelgraph.onnx_model.simplifier import rename_in


def without_shadowing(program: Program) -> Program:
    """It changes the program's own nodes."""
    main = program.main
    if not any(step.bodies for step in main.steps):
        return program
    names, outermost = Names(tensor_names(main)), [_own_names(program.source.graph)]
    steps = [
        read_step(step.proto, step.name) if step.bodies and _separate(step.proto, outermost, names) else step
        for step in main.steps
    ]
    return program.with_steps(steps, main.constants, {})


def _separate(node: NodeProto, outer: Sequence[set[str]], names: Names) -> bool:
    """Whether anything was renamed."""
    changed = False
    for graph in graphs_of(node):
        own = _own_names(graph)
        if clashes := sorted(name for scope in outer for name in own & scope):
            rename_in(graph, {name: names.fresh(name) for name in clashes})
            own, changed = _own_names(graph), True
        for inner in graph.node:
            changed |= _separate(inner, [*outer, own], names)
    return changed


def _own_names(graph: GraphProto) -> set[str]:
    weights = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    made = (name for node in graph.node for name in node.output)
    return {*(value.name for value in graph.input), *(weight.name for weight in weights), *made} - {""}
