"""Saves one piece with its inputs and expected outputs, for whoever must fix it."""

import shutil
from pathlib import Path

from partita.bundles.bundle import Bundle, sha256_of
from partita.bundles.plan_file import PLAN_FILE
from partita.bundles.staged_output import staged_bundle
from partita.execution.tensor_files import write_tensors
from partita.execution.verification.findings import Culprit
from partita.planning.plan import Plan, PlannedTensor

INPUTS_FILE, EXPECTED_FILE = "inputs.npz", "expected.npz"


def save_reproduction(bundle: Bundle, culprit: Culprit, out: Path) -> None:
    """Writes a bundle of that piece alone, so `partita run` runs it as well as onnxruntime does."""
    subgraph = bundle.plan.subgraphs[culprit.subgraph]
    with staged_bundle(out) as folder:
        for name in (str(subgraph.file), *subgraph.data_files):
            shutil.copyfile(bundle.folder / name, folder / name)
        for name, values in ((INPUTS_FILE, culprit.inputs), (EXPECTED_FILE, culprit.expected)):
            with (folder / name).open("wb") as file:
                write_tensors(file, values)
        plan = _plan_of_one(bundle.plan, culprit.subgraph)
        digests = {path.name: sha256_of(path) for path in sorted(folder.iterdir())}
        (folder / PLAN_FILE).write_bytes(plan.model_copy(update={"sha256": digests}).to_json())


def _plan_of_one(plan: Plan, number: int) -> Plan:
    subgraph = plan.subgraphs[number]
    inputs, outputs = list(dict.fromkeys(subgraph.input_names)), list(dict.fromkeys(subgraph.output_names))
    known = {tensor.name: tensor for tensor in plan.tensors}
    tensors: list[PlannedTensor] = [
        known[name].model_copy(update={"role": "input", "index": -position - 1, "writer": None, "readers": [0]})
        for position, name in enumerate(inputs)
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
