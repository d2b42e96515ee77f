"""The flags that several jobs have."""

import argparse
from pathlib import Path
from typing import get_args

from partita.runtime.runtime_settings import Fuser

FUSERS = get_args(Fuser)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="an ONNX file or a JSON graph")
    parser.add_argument("--devices", metavar="FILE", required=True, help="a YAML or JSON file, or a preset's name")
    add_input_flags(parser)


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs (each may repeat)")
    group.add_argument("--shape", metavar="NAME=1x3x48x320", action="append", help="fix an input's shape")
    group.add_argument("--dim", metavar="NAME=N", action="append", help="fix a named dimension")
    group.add_argument("--value", metavar="NAME=JSON", action="append", help="fix an input's value")
    group.add_argument(
        "--tensor-type", metavar="NAME=float32[1x3]", action="append", help="the type that a custom operator makes"
    )


def add_planning_flags(parser: argparse.ArgumentParser, with_partitioner: bool = True) -> None:
    group = parser.add_argument_group("planning")
    if with_partitioner:
        group.add_argument(
            "--partitioner",
            metavar="NAME",
            help="greedy-first-support (the default), branch-parallel, cost-based, a plug-in's name, or FILE.py:Class",
        )
        group.add_argument("--partitioner-option", metavar="NAME=VALUE", action="append", help="a plug-in's own option")
    group.add_argument("--objective", metavar="latency|throughput", help="what to make small (default: latency)")
    group.add_argument("--effort", metavar="X", help="scale a search's work (default: 1)")
    group.add_argument("--deadline-s", metavar="S", help="stop a search after this many seconds")
    group.add_argument("--rewrite", action="store_true", help="rewrite what a device lacks, where that helps")
    group.add_argument("--approximate", action="store_true", help="let --rewrite use approximations too")
    group = parser.add_argument_group("constraints")
    group.add_argument(
        "--pin", metavar="PATTERN=DEVICE", action="append", help="put a node, an operator or a glob on a device"
    )
    group.add_argument("--partition-config", metavar="FILE", type=Path, help="Paddle Lite rules that force a fallback")
    group.add_argument("--min-subgraph-size", metavar="N", help="the fewest nodes in an accelerator's subgraph")
    group = parser.add_argument_group("cost tables")
    group.add_argument("--preferred-costs", metavar="FILE", type=Path, help="the table that is asked first")
    group.add_argument("--costs", metavar="FILE", type=Path, action="append", help="a table; of several, the fastest")
    group.add_argument("--fallback-costs", metavar="FILE", type=Path, help="the table that is asked last")


def add_bundle_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR", help="the bundle: a folder or a .zip")
    add_custom_ops_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_custom_ops_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "a shared library of custom operators; may be repeated"
    parser.add_argument("--custom-ops", type=Path, action="append", metavar="LIBRARY", help=meaning)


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
        help="simple runs one piece at a time; profiling writes a trace (default: parallel, or simple with no fusion)",
    )
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="TRACE.json",
        help="profile, and write the Chrome trace here (default: partita-trace.json)",
    )
    parser.add_argument(
        "--engine", type=str.lower, choices=("local", "ray"), help="run in this process, or on Ray actors"
    )
    parser.add_argument("--ray-address", metavar="ADDRESS", help="the Ray cluster (default: start one on loopback)")
