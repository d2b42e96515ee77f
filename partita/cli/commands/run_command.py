"""Run a bundle on inputs from a file."""

import argparse
import json
import sys
from pathlib import Path

from partita.basics.errors import printable
from partita.cli.run_flags import add_bundle_flags, add_executor_flags, check_trace, executor_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--inputs", type=Path, metavar="IN.npz", help="arrays named after the model's inputs")
    parser.add_argument("--out", type=Path, required=True, metavar="OUT.npz", help="where to write the outputs")
    add_executor_flags(parser)
    add_bundle_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from partita.basics.output_files import atomic_file, check_out
    from partita.bundles.bundle import bundle_paths, open_bundle
    from partita.execution.executor import Executor
    from partita.execution.feeds import FeedChecker
    from partita.execution.loaded_piece import check_runnable, check_unchanged
    from partita.execution.tensor_files import read_tensors, write_tensors
    from partita.execution.verification.differences import form_of

    with open_bundle(arguments.bundle) as bundle:
        plan = bundle.plan
        check_runnable(plan)
        check_out(arguments.out, [arguments.inputs, *arguments.custom_ops, *bundle_paths(arguments.bundle, plan)])
        check_trace(arguments, arguments.inputs, arguments.out)
        feed = read_tensors(arguments.inputs, plan.inputs) if arguments.inputs else {}
        # Before the pieces load, which can take a while.
        FeedChecker(plan).checked(feed)
        check_unchanged(bundle)
        with (
            atomic_file(arguments.out) as file,
            Executor.open(bundle.folder, **executor_options(arguments)) as executor,
        ):
            outputs = executor.run(feed)
            write_tensors(file, outputs)
    forms = {name: form_of(value) for name, value in outputs.items()}
    report = sys.stderr if arguments.out == Path("/dev/stdout") else sys.stdout
    if arguments.json:
        print(json.dumps({"out": str(arguments.out), "outputs": forms}), file=report)
    else:
        lines = [f"{printable(name)}: {form}" for name, form in forms.items()]
        print("\n".join([*lines, f"Wrote {printable(str(arguments.out))}"]), file=report)
    return 0
