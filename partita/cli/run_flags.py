"""The flags that `run`, `verify` and `bench` share."""

import argparse
from pathlib import Path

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
