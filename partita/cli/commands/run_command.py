"""Run a bundle on inputs from a file."""

import argparse
import json
from pathlib import Path

import partita
from partita.basics.errors import printable
from partita.cli.calls import keywords_of, to_stderr
from partita.cli.run_flags import add_bundle_flags, add_executor_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--inputs", type=Path, metavar="IN.npz", help="arrays named after the model's inputs")
    parser.add_argument("--out", type=Path, required=True, metavar="OUT.npz", help="where to write the outputs")
    add_executor_flags(parser)
    add_bundle_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    forms = partita.run(**keywords_of(arguments), on_trace=to_stderr).forms()
    say = to_stderr if arguments.out == Path("/dev/stdout") else print
    if arguments.json:
        say(json.dumps({"out": str(arguments.out), "outputs": forms}))
    else:
        lines = [f"{printable(name)}: {form}" for name, form in forms.items()]
        say("\n".join([*lines, f"Wrote {printable(str(arguments.out))}"]))
    return 0
