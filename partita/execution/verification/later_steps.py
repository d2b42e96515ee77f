"""Checks a bundle that has state over several steps, as a sequence runs them."""

from collections.abc import Iterator, Sequence
from typing import Any

from partita.basics.errors import quoted
from partita.execution.executor import Executor
from partita.feeds.reference import Sample
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import reached_from
from partita.planning.plan import Plan


def state_faults(graph: ir.Graph, plan: Plan) -> list[str]:
    """A message for each growing state whose next value has nothing of the last, so that a sequence would lose it."""
    return [
        f"The state {quoted(each.input)} is taken to grow, but its next value, {quoted(each.output)}, is not made "
        "from it. Partition again with the right pairs in --state."
        for each in plan.state
        if each.output and each.growing_axes and any(each.input in node.reads for node in graph.nodes)
        if each.output not in reached_from(graph, [each.input])
    ]


def stays_empty(plan: Plan, steps: Sequence[Sample]) -> list[str]:
    """A message for each state that is taken to grow, and is still empty after the last step."""
    return [
        f"The state {quoted(each.input)} starts empty and stays so, so a sequence keeps nothing in it."
        for each in plan.state
        if each.output and steps and any(not steps[-1].wanted[each.output].shape[at] for at in each.growing_axes)
    ]


def outputs_of_sequence(executor: Executor, plan: Plan, steps: Sequence[Sample]) -> Iterator[dict[str, Any]]:
    """The outputs of each step, with the new state under its outputs' names. Only the first is given the state."""
    names = {each.input for each in plan.state}
    with executor.sequence({name: steps[0].feed[name] for name in names}) as sequence:
        for step in steps:
            outputs = sequence.run({name: value for name, value in step.feed.items() if name not in names})
            state = sequence.state
            yield outputs | {each.output: state[each.input] for each in plan.state if each.output}
