"""Puts new nodes in the place of a program's own, for rewrites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx import NodeProto, TensorProto, helper

from partita.modelgraph.onnx_model.program import Names, Program, Step, constant_of, read_step, sort_steps, tensor_names
from partita.modelgraph.onnx_model.simplifier import renamed


@dataclass(frozen=True, slots=True)
class Replacement:
    """What to compute in place of some nodes.

    `nodes` read the model's tensors, and write those outputs of the old nodes that are still read, under their names.
    Every other name that they or `weights` define is local, and is changed if it is taken.
    """

    old: Sequence[str]
    """Planning nodes. Of a quantized unit, only the inner operator is replaced."""
    nodes: Sequence[NodeProto] = ()
    weights: Sequence[TensorProto] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Old outputs that are just another tensor, as when an Identity is dropped."""


def with_replacements(program: Program, replacements: Sequence[Replacement]) -> Program:
    main = program.main
    by_name = {step.name: step for step in main.steps}
    node_names, tensors = Names([*by_name, *program.removed]), Names(tensor_names(main))
    constants, aliases, removed = dict(main.constants), dict[str, str](), dict[str, str]()
    new_steps: dict[str, list[Step]] = {}
    for replacement in replacements:
        old = [by_name[name] for name in replacement.old]
        origins = tuple(dict.fromkeys(name for step in old for name in step.origins or (step.name,)))
        kept = {"", *(name for step in old for name in step.outputs)}
        defined = [
            *(w.name for w in replacement.weights),
            *(name for node in replacement.nodes for name in node.output),
        ]
        renames = {name: tensors.fresh(name) for name in defined if name not in kept}
        constants |= {renames.get(weight.name, weight.name): weight for weight in replacement.weights}
        aliases |= {name: renames.get(source, source) for name, source in replacement.aliases.items()}
        removed |= dict.fromkeys(origins, "rewritten")
        new_steps |= {step.name: [] for step in old}
        for node in replacement.nodes:
            step = read_step(
                renamed(node, renames), node_names.fresh(f"{origins[0]}/{node.name or node.op_type}"), origins
            )
            if (constant := constant_of(step)) is None:
                new_steps[old[-1].name].append(step)
            else:
                constants[step.outputs[0]] = constant
    steps = [new for step in main.steps for new in new_steps.get(step.name, (step,))]
    if aliases:
        steps = _aliased(steps, aliases, program, node_names)
    return program.with_steps(sort_steps(steps, {*main.inputs, *constants}, main.outputs), constants, removed)


def _aliased(steps: list[Step], aliases: Mapping[str, str], program: Program, node_names: Names) -> list[Step]:
    sources: dict[str, str] = {}
    for name in aliases:
        chain = [name]
        while chain[-1] in aliases and chain[-1] not in sources:
            chain.append(aliases[chain[-1]])
        sources |= dict.fromkeys(chain[:-1], sources.get(chain[-1], chain[-1]))
    # A model output keeps its name: its source takes that name, or is copied if it has to keep its own.
    outputs = dict.fromkeys(program.main.outputs)
    free = {name for step in steps for name in step.outputs} - outputs.keys()
    writers = {name: step for step in program.main.steps for name in step.outputs}
    taken, copies = {}, {}
    for name in filter(sources.__contains__, outputs):
        source = sources.pop(name)
        if source in free and source not in taken:
            taken[source] = name
        else:
            copies[name] = source
    renames = {name: taken.get(source, source) for name, source in sources.items()} | taken
    steps = [
        step
        if renames.keys().isdisjoint((*step.reads, *step.outputs))
        else read_step(renamed(step.proto, renames), step.name, step.origins)
        for step in steps
    ]
    for name, source in copies.items():
        origins = writers[name].origins or (writers[name].name,)
        copy = helper.make_node("Identity", [taken.get(source, source)], [name])
        steps.append(read_step(copy, node_names.fresh(f"{origins[0]}/Identity"), origins))
    return steps
