"""Each job's help and flags. A flag's value goes to the function of the job's name, as a keyword."""

from argparse import ArgumentParser
from pathlib import Path

from partita.cli import shared_flags


def partition(parser: ArgumentParser) -> None:
    """Split a model between devices, and write the bundle.

    Exit status: 0 done; 1 a gate failed, and the bundle is still written; 2 bad input; 3 no plan fits the devices.
    """
    shared_flags.add_model_flags(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the bundle: a folder, or a .zip")
    parser.add_argument("--json", action="store_true", help="print plan.json in place of the table")
    parser.add_argument("--server", metavar="URL", help="do the job on this server, with the token in PARTITA_TOKEN")
    shared_flags.add_planning_flags(parser)
    gates = parser.add_argument_group("gates for CI")
    gates.add_argument("--require-device", metavar="NAME", action="append", help="fail if a node is elsewhere")
    gates.add_argument("--allow-fallback", metavar="OP|GLOB", action="append", help="but for these nodes")
    gates.add_argument("--max-subgraphs", metavar="N", help="fail if the accelerators have more subgraphs")
    gates.add_argument("--max-latency-ms", metavar="MS", help="fail if the predicted latency is higher")
    gates.add_argument("--baseline", metavar="PLAN", type=Path, help="fail if the plan is worse than this plan.json")
    gates.add_argument("--baseline-tolerance", metavar="SHARE", help="by how much it may be: 0.05 or 5%% (default: 0)")
    gates.add_argument("--junit", metavar="FILE", type=Path, help="write the gates' results as JUnit XML")
    gates.add_argument("--markdown", metavar="FILE", type=Path, help="write a summary in Markdown")


def verify(parser: ArgumentParser) -> None:
    """Check that a bundle gives the whole model's outputs, and find the piece at fault if not."""
    shared_flags.add_reference_flags(parser)
    parser.add_argument(
        "--fuser",
        type=str.lower,
        choices=shared_flags.FUSERS,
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
    shared_flags.add_bundle_flags(parser)


def run(parser: ArgumentParser) -> None:
    """Run a bundle on inputs from a file."""
    parser.add_argument("--inputs", type=Path, metavar="IN.npz", help="arrays named after the model's inputs")
    parser.add_argument("--out", type=Path, required=True, metavar="OUT.npz", help="where to write the outputs")
    shared_flags.add_executor_flags(parser)
    shared_flags.add_bundle_flags(parser)


def bench(parser: ArgumentParser) -> None:
    """Measure a bundle's latency and throughput beside the whole model's."""
    shared_flags.add_reference_flags(parser)
    parser.add_argument("--seconds", type=float, help="about how long to measure (default: 6)")
    parser.add_argument("--in-flight", type=int, metavar="N", help="requests at once in a stream (default: the plan's)")
    shared_flags.add_executor_flags(parser)
    shared_flags.add_bundle_flags(parser)


def explain(parser: ArgumentParser) -> None:
    """Say why each node is where it is, and what would make the plan better."""
    parser.add_argument("bundle", metavar="DIR", type=Path, help="the bundle: a folder, or a .zip")
    parser.add_argument("node", metavar="NODE", nargs="?", help="only this node, operator or glob, with no advice")
    parser.add_argument("--json", action="store_true", help="print JSON, with every node's reasons")
    parser.add_argument("--all", action="store_true", help="shorten no list")
    advice = parser.add_mutually_exclusive_group()
    advice.add_argument(
        "--no-advice", dest="advice", action="store_false", help="give only the reasons, which is quicker"
    )
    advice.add_argument("--replan", metavar="N", type=int, help="check the N best screened changes by a full search")


def report(parser: ArgumentParser) -> None:
    """Write a plan's report as one self-contained HTML file, or its graph as DOT."""
    parser.add_argument("bundle", type=Path, metavar="DIR", help="the bundle: a folder or a .zip")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="REPORT.html", help="the file to write, or - for standard output"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("html", "dot"),
        help="default: dot for a name that ends in .dot or .gv, and otherwise html",
    )
    parser.add_argument("--nodes", action="store_true", help="for DOT: every node, in a cluster for its subgraph")
    parser.add_argument("--title", help="what the report calls the model (default: the bundle's name)")


def compare(parser: ArgumentParser) -> None:
    """Run every partitioner on one model, and print one table.

    It writes no bundle. Exit status: 0 done; 2 bad input; 3 none of them found a plan.
    """
    shared_flags.add_model_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--partitioner", metavar="FILE.py:Class", action="append", help="compare it too")
    shared_flags.add_planning_flags(parser, with_partitioner=False)


def diff(parser: ArgumentParser) -> None:
    """Say which nodes moved between two plans, and what that cost.

    Nodes are matched by structure, so the exporter may have renamed them. The exit status is 0 whether or not the
    plans differ: `partita partition --baseline` is the gate.
    """
    parser.add_argument("before", metavar="A", type=Path, help="the earlier bundle: a folder, or a .zip")
    parser.add_argument("after", metavar="B", type=Path, help="the later bundle")
    parser.add_argument("--json", action="store_true", help="print JSON, with every node that changed")
    parser.add_argument("--all", action="store_true", help="shorten no list")


def profile(parser: ArgumentParser) -> None:
    """Measure what a model's nodes and cuts cost on this machine, and write a cost table.

    Pass the table to `partita partition --costs`, with the same devices and shapes. Run it on an idle machine.
    """
    shared_flags.add_model_flags(parser)
    parser.add_argument("--out", metavar="COSTS.json", type=Path, required=True, help="the cost table")
    parser.add_argument("--inputs", metavar="IN.npz", type=Path, help="they fix open shapes (default: made-up inputs)")
    parser.add_argument("--seconds", metavar="S", type=float, help="how long to measure each runtime (default: 3)")
    shared_flags.add_custom_ops_flag(parser)
    parser.add_argument("--json", action="store_true", help="print what was measured as JSON")


def costs(parser: ArgumentParser) -> None:
    """Merge cost tables, or make one from an onnxruntime profile of a real device."""
    actions = parser.add_subparsers(metavar="merge|import", required=True)
    summary = "Merge tables into one that keeps the fastest of each time."
    merging = actions.add_parser("merge", help=summary, description=summary, allow_abbrev=False)
    merging.add_argument("tables", metavar="TABLE", type=Path, nargs="+", help="a cost table")

    summary = "Make a table from the JSON file that onnxruntime writes with enable_profiling."
    importing = actions.add_parser("import", help=summary, description=summary, allow_abbrev=False)
    importing.add_argument("profile", metavar="PROFILE", type=Path, help="the profile")
    importing.add_argument("--model", type=Path, required=True, help="the ONNX model that was profiled")
    importing.add_argument("--kind", metavar="NAME", required=True, help="the kind, or name, of the devices to price")
    importing.add_argument("--provider", metavar="NAME", help="whose times to take, where several ran")
    shared_flags.add_input_flags(importing)

    for action in (merging, importing):
        action.add_argument("--out", metavar="COSTS.json", type=Path, required=True, help="the table to write")
        action.add_argument("--json", action="store_true", help="print what it holds as JSON")


JOBS = (partition, verify, run, bench, explain, report, compare, diff, profile, costs)
