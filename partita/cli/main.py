"""Parses the command line, runs one subcommand, and turns errors into a message and an exit status."""

import argparse
import atexit
import gc
import inspect
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

from partita.basics.errors import InputError, PartitaError, did_you_mean, file_error, quoted
from partita.cli.example_command import example
from partita.cli.job_flags import JOBS
from partita.cli.job_runner import run_job

_INTERRUPTED = 128 + signal.SIGINT
_BROKEN_PIPE = 141
# How many objects are made between runs of the cycle collector. More saves time, and keeps garbage for longer.
_GC_THRESHOLD = 1_000_000
_SERVER_GC_THRESHOLD = 200_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError("bad-usage", f"{message}\nSee `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        signal.signal(signal.SIGTERM, _exit_on_signal)
        # A big graph is millions of objects that hold no cycles. By default, looking for some takes half the time.
        gc.set_threshold(_SERVER_GC_THRESHOLD if words[:1] == ["serve"] else _GC_THRESHOLD)
        # Without this, Python would free every class and function of every module, one by one, as it exits.
        atexit.register(gc.freeze)
        _set_up_streams()
    try:
        status = _run(words)
        print(end="", flush=True)
        return status
    except PartitaError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:
        # Python flushes standard output again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # The status is that of SIGPIPE. It can't be 0, since a gate or a check may have failed.
        return _BROKEN_PIPE
    except MemoryError:
        print("error: out of memory. Give the process more, or use a smaller model or shapes.", file=sys.stderr)
        return PartitaError.exit_status
    except OSError as error:
        print(f"error: {file_error(error)}", file=sys.stderr)
        return InputError.exit_status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED


def _set_up_streams() -> None:
    """Files and pipes get the same UTF-8 everywhere, as JSON must be. A terminal gets escapes for what it lacks."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            # It was closed. This takes its descriptor too, which a file of the bundle would get otherwise.
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace", newline="\n")


def _exit_on_signal(number: int, frame: FrameType | None) -> NoReturn:
    """Exits by an exception, so that a cancelled CI job cleans up its half-written output."""
    raise SystemExit(128 + number)


def serve(parser: argparse.ArgumentParser) -> None:
    """Serve the HTTP API.

    Each flag is also a variable: --max-upload is PARTITA_MAX_UPLOAD.
    With PARTITA_TOKEN set, requests need that bearer token.
    """
    # Its flags come from the server's settings, which no other command needs.
    from partita.cli.serve_command import add_serve_flags

    add_serve_flags(parser)


def _run(words: list[str]) -> int:
    parser = _Parser(prog="partita", description="Splits a model between devices, and runs the pieces.")
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    parser.set_defaults(run=run_job, main=main)
    for command in (example, *JOBS, serve):
        manual = inspect.getdoc(command) or ""
        # No abbreviations: a new flag would break a script that relied on one.
        own = subparsers.add_parser(
            command.__name__, help=manual.partition("\n")[0], description=manual, allow_abbrev=False
        )
        if command.__name__ in words:
            command(own)
    if words and not words[0].startswith("-") and words[0] not in subparsers.choices:
        parser.error(f"There is no command {quoted(words[0])}.{did_you_mean(words[0], subparsers.choices)}")
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        at_fault = subparsers.choices.get(arguments.command, parser)
        flags = [word.strip("[]") for word in at_fault.format_usage().split() if word.lstrip("[").startswith("--")]
        at_fault.error(f"Unknown argument {quoted(unknown[0])}.{did_you_mean(unknown[0].partition('=')[0], flags)}")
    if arguments.version:
        # Imported here, since it takes a third of the time that `--help` needs.
        from importlib.metadata import version

        print(f"partita {version('partita')}")
        return 0
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return InputError.exit_status
    status: int = arguments.run(arguments)
    return status
