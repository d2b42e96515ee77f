"""One subgraph of a plan as a plan of its own, which the executor can run by itself."""

from partita.planning.plan import Plan


def single_piece_plan(plan: Plan, number: int) -> Plan:
    """Its inputs and outputs are the subgraph's, with their types and shapes."""
    subgraph = plan.subgraphs[number]
    inputs, outputs = list(dict.fromkeys(subgraph.input_names)), list(dict.fromkeys(subgraph.output_names))
    known = {tensor.name: tensor for tensor in plan.tensors}
    roles: list[tuple[list[str], dict[str, object]]] = [
        (inputs, {"role": "input", "writer": None, "readers": [0]}),
        (outputs, {"role": "output", "writer": 0, "readers": []}),
    ]
    tensors = [
        known[name].model_copy(update={**role, "index": -position - 1})
        for names, role in roles
        for position, name in enumerate(names)
        if name in known
    ]
    ends = {
        "input_names": inputs,
        "input_indexes": list(range(-1, -len(inputs) - 1, -1)),
        "output_names": outputs,
        "output_indexes": list(range(-1, -len(outputs) - 1, -1)),
    }
    return Plan(
        partitioner=plan.partitioner,
        objective=plan.objective,
        inputs=inputs,
        outputs=outputs,
        subgraphs=[subgraph.model_copy(update=ends)],
        tensors=tensors,
        instances=[instance for instance in plan.instances if instance.name == subgraph.device],
        data_files=subgraph.data_files,
        predicted=plan.predicted,
    )
