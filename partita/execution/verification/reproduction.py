"""Saves one piece with its inputs and expected outputs, for whoever must fix it."""

import shutil
from pathlib import Path

from partita.bundles.bundle import Bundle, sha256_of
from partita.bundles.plan_file import PLAN_FILE
from partita.bundles.staged_output import staged_bundle
from partita.execution.verification.result import Culprit
from partita.execution.verification.single_piece import single_piece_plan
from partita.runtime.tensor_files import write_tensors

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
        plan = single_piece_plan(bundle.plan, culprit.subgraph)
        digests = {path.name: sha256_of(path) for path in sorted(folder.iterdir())}
        (folder / PLAN_FILE).write_bytes(plan.model_copy(update={"sha256": digests}).to_json())
