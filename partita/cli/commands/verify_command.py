"""Check that a bundle gives the whole model's outputs, and find the piece at fault if not."""

import argparse
from pathlib import Path

import partita
from partita.cli.calls import call, show
from partita.cli.run_flags import FUSERS, add_bundle_flags, add_reference_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reference_flags(parser)
    parser.add_argument(
        "--fuser",
        type=str.lower,
        choices=FUSERS,
        default="none",
        help="onnxruntime's optimization level, on both sides (default: none, since cuts change what is fused)",
    )
    parser.add_argument("--rtol", type=float, help="the relative tolerance (default: 1e-4, or as the plan needs)")
    parser.add_argument("--atol", type=float, help="the absolute tolerance (default: 1e-5, or as the plan needs)")
    parser.add_argument(
        "--save-repro",
        type=Path,
        metavar="DIR",
        help="on failure, save the piece at fault with its inputs and expected outputs, as a folder or a .zip",
    )
    add_bundle_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    result = call(partita.verify, arguments)
    show(result.json_text() if arguments.json else result.text())
    return 0 if result.ok else 1
