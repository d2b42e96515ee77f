"""The flags that `run`, `verify` and `bench` share."""

import argparse
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError

FUSERS = ("none", "basic", "extended", "all", "default")


def add_bundle_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR", help="the bundle: a folder or a .zip")
    parser.add_argument(
        "--custom-ops",
        type=Path,
        action="append",
        default=[],
        metavar="LIBRARY",
        help="a shared library of custom operators; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_reference_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, required=True, help="the ONNX model that was partitioned")
    parser.add_argument("--inputs", type=Path, metavar="IN.npz", help="the inputs (default: made-up ones)")


def add_executor_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fuser",
        type=str.lower,
        choices=FUSERS,
        help="onnxruntime's optimization level (default: each device's runtime.fuser)",
    )
    parser.add_argument(
        "--executor",
        type=str.lower,
        choices=("simple", "parallel", "profiling", "default"),
        default="default",
        help="simple runs one piece at a time; profiling writes a trace (default: parallel, or simple with no fusion)",
    )
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="TRACE.json",
        help="profile, and write the Chrome trace here (default: partita-trace.json)",
    )
    parser.add_argument(
        "--engine",
        type=str.lower,
        choices=("local", "ray"),
        default="local",
        help="run in this process, or on Ray actors",
    )
    parser.add_argument("--ray-address", metavar="ADDRESS", help="the Ray cluster (default: start one on loopback)")


def check_trace(arguments: argparse.Namespace, *others: Path | None) -> None:
    """The executor guards the bundle's files. These are the command's others."""
    from partita.basics.output_files import check_out

    if arguments.trace:
        if any(other and other.resolve() == arguments.trace.resolve() for other in others):
            raise InputError("bad-out", "--trace names a file that this command also uses. Give another.", "trace")
        check_out(arguments.trace, [arguments.bundle, *arguments.custom_ops], "trace")


def executor_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Executor.open`."""
    names = ("fuser", "executor", "trace", "engine", "ray_address", "custom_ops")
    return {name: getattr(arguments, name) for name in names}
