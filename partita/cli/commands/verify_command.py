"""Check that a bundle gives the whole model's outputs, and find the piece at fault if not."""

import argparse
import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partita.basics.errors import listed, printable
from partita.cli.progress_line import shown_progress
from partita.cli.run_flags import FUSERS, add_bundle_flags, add_reference_flags

if TYPE_CHECKING:
    from partita.execution.verification.verifier import Verification
    from partita.planning.plan import Plan

_MOST_ROWS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reference_flags(parser)
    parser.add_argument(
        "--fuser",
        type=str.lower,
        choices=FUSERS,
        default="none",
        help="onnxruntime's optimization level, on both sides (default: none, since cuts change what is fused)",
    )
    parser.add_argument("--rtol", type=tolerance, help="the relative tolerance (default: 1e-4, or as the plan needs)")
    parser.add_argument("--atol", type=tolerance, help="the absolute tolerance (default: 1e-5, or as the plan needs)")
    parser.add_argument(
        "--save-repro",
        type=Path,
        metavar="DIR",
        help="on failure, save the piece at fault with its inputs and expected outputs, as a folder or a .zip",
    )
    add_bundle_flags(parser)


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    from partita.basics.output_files import check_out
    from partita.bundles.bundle import bundle_paths, open_bundle
    from partita.bundles.staged_output import check_replaceable
    from partita.execution.verification.reproduction import save_reproduction
    from partita.execution.verification.verifier import VerifyOptions, verify

    options = VerifyOptions(arguments.inputs, arguments.fuser, arguments.rtol, arguments.atol, arguments.custom_ops)
    with open_bundle(arguments.bundle) as bundle:
        if arguments.save_repro:
            sources = [arguments.inputs, arguments.model, *bundle_paths(arguments.bundle, bundle.plan)]
            check_out(arguments.save_repro, sources, "save_repro", folder=True)
            check_replaceable(arguments.save_repro, "save_repro")
        with shown_progress() as progress:
            verdict = verify(bundle, arguments.model, options, progress)
        if verdict.culprit and arguments.save_repro:
            save_reproduction(bundle, verdict.culprit, arguments.save_repro)
    print(json.dumps(_document(verdict, bundle.plan, arguments)) if arguments.json else _text(verdict, arguments))
    return 0 if verdict.passed else 1


def _document(verdict: "Verification", plan: "Plan", arguments: argparse.Namespace) -> dict[str, Any]:
    from partita.execution.verification.differences import form_of

    culprit = verdict.culprit
    return {
        "passed": verdict.passed,
        "outputs": {
            name: {"passed": each.passed, **dataclasses.asdict(each)} for name, each in verdict.outputs.items()
        },
        "tolerance": dataclasses.asdict(verdict.tolerance),
        "fuser": arguments.fuser,
        "made_up_inputs": arguments.inputs is None,
        "inputs": {name: form_of(value) for name, value in verdict.feed.items()},
        "random_operators": verdict.random_operators,
        "changed_files": verdict.changed_files,
        "notes": verdict.notes,
        "culprit": culprit
        and {
            "subgraph": culprit.subgraph,
            "file": plan.subgraphs[culprit.subgraph].file,
            "device": plan.subgraphs[culprit.subgraph].device,
            "tensor": culprit.tensor,
            "max_error": culprit.difference and culprit.difference.max_error,
            "message": culprit.finding,
            "reproduction": arguments.save_repro and str(arguments.save_repro),
        },
    }


def _text(verdict: "Verification", arguments: argparse.Namespace) -> str:
    from partita.execution.verification.differences import named_forms

    if verdict.passed:
        lines = ["OK: the pieces match the whole model."]
    elif verdict.outputs and all(each.passed for each in verdict.outputs.values()):
        lines = ["FAILED: the outputs match, but the bundle is not as it was written."]
    else:
        lines = ["FAILED: the pieces don't give the whole model's outputs."]
    worst_first = sorted(verdict.outputs.items(), key=lambda item: (item[1].passed, -item[1].max_error))
    lines += [f"  {printable(name)}: {difference}" for name, difference in worst_first[:_MOST_ROWS]]
    if len(worst_first) > _MOST_ROWS:
        lines.append(f"  and {len(worst_first) - _MOST_ROWS} more outputs")
    if verdict.culprit:
        lines.append(verdict.culprit.finding)
    if verdict.changed_files:
        lines.append(f"Changed since the bundle was written: {listed(verdict.changed_files)}.")
    if verdict.culprit and arguments.save_repro:
        lines.append(f"Saved that piece with inputs.npz and expected.npz in {printable(str(arguments.save_repro))}.")
    elif verdict.culprit:
        lines.append("Add --save-repro DIR to save that piece with its inputs.")
    if arguments.inputs is None and verdict.feed:
        lines.append(f"Made-up inputs: {named_forms(verdict.feed)}.")
    bounds = verdict.tolerance
    lines.append(f"Tolerance: rtol {bounds.rtol:g}, atol {bounds.atol:g}. Optimization level: {arguments.fuser}.")
    return "\n".join([*lines, *verdict.notes])
