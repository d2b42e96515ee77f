"""Calls a job's function with the flags as its keywords, and prints its result."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from partita.basics.errors import printable
from partita.cli.progress_line import shown_progress

_Result = TypeVar("_Result")
_FOR_THE_COMMAND = ("command", "run", "main", "version", "json", "all")


def keywords_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        name: value for name, value in vars(arguments).items() if value is not None and name not in _FOR_THE_COMMAND
    }


def call(job: Callable[..., _Result], arguments: argparse.Namespace, **more: Any) -> _Result:
    with shown_progress() as progress:
        return job(**keywords_of(arguments) | more, progress=progress)


def show(text: str) -> None:
    print(text, end="", flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr)
