"""Each job's help and flags. A flag's value goes to the function of the job's name, as a keyword."""

from argparse import ArgumentParser
from pathlib import Path

from partita.analysis.gates.gate_options import Gates
from partita.analysis.sweeps.sweep_options import SweepOptions
from partita.api.options import CacheKeywords, RequestKeywords
from partita.basics.options.declaration import declared_options
from partita.cli import shared_flags
from partita.cli.shared_flags import add_declared_flag, add_declared_flags, flag
from partita.modelgraph.input_options import InputOptions
from partita.planning.inputs.plan_options import PlanOptions


def _add_partitioner_flag(parser: ArgumentParser) -> None:
    """Only the command line may name a file, so the declared help doesn't mention that."""
    option = declared_options(PlanOptions)["partitioner"]
    add_declared_flag(parser, option._replace(help=f"{option.help} FILE.py:Class runs your own."))


def _add_samples_flag(parser: ArgumentParser) -> None:
    samples = declared_options(RequestKeywords)["samples"]
    add_declared_flag(parser, samples._replace(help="Real inputs: an .npz file with one feed, or a folder of them."))


def partition(parser: ArgumentParser) -> None:
    """Split a model between devices, and write the bundle.

    Exit status: 0 done; 1 a gate failed, and the bundle is still written; 2 bad input; 3 no plan fits the devices.
    """
    shared_flags.add_model_flags(parser)
    flag(parser, "--out DIR", "the bundle to write: a folder or a .zip", required=True)
    flag(parser, "--json", "print plan.json in place of the table")
    flag(parser, "--server URL", "do the job on this server, with the token in PARTITA_TOKEN")
    _add_partitioner_flag(parser)
    flag(parser, "--junit FILE", "write the gates' results as JUnit XML")
    flag(parser, "--markdown FILE", "write a summary in Markdown")
    shared_flags.add_provider_option_flag(parser)
    add_declared_flags(parser, RequestKeywords, Gates)


def verify(parser: ArgumentParser) -> None:
    """Check that a bundle gives the whole model's outputs, and find the node at fault if not."""
    shared_flags.add_reference_flags(parser)
    _add_samples_flag(parser)
    flag(parser, "--fuser none|basic|extended|all|default", "for both sides (default: run's, for the pieces alone)")
    flag(parser, "--rtol X", "the relative tolerance (default: 1e-4, or as the plan needs)", type=float)
    flag(parser, "--atol X", "the absolute tolerance (default: 1e-5, or as the plan needs)", type=float)
    flag(parser, "--save-repro DIR", "on failure, save the piece at fault with its inputs and expected outputs")
    gates = parser.add_argument_group("gates on every output, in place of the default tolerance")
    flag(gates, "--max-error X", "the largest absolute error", type=float)
    flag(gates, "--min-cosine X", "the least cosine similarity", type=float)
    flag(gates, "--min-sqnr-db DB", "the least signal-to-quantization-noise ratio", type=float)
    flag(gates, "--min-top-k SHARE", "the least top-k agreement, from 0 to 1", type=float)
    flag(gates, "--top-k K", "the k of top-k agreement (default: 5)", type=int)
    shared_flags.add_bundle_flags(parser)


def run(parser: ArgumentParser) -> None:
    """Run a bundle on inputs from a file."""
    flag(parser, "--inputs IN.npz", "arrays named after the model's inputs")
    flag(parser, "--out OUT.npz", "where to write the outputs", type=Path, required=True)
    shared_flags.add_executor_flags(parser)
    shared_flags.add_bundle_flags(parser)


def bench(parser: ArgumentParser) -> None:
    """Measure a bundle's latency and throughput beside the whole model's."""
    shared_flags.add_reference_flags(parser)
    flag(parser, "--seconds S", "about how long to measure (default: 6)", type=float)
    flag(parser, "--variant NAME", "the variant to measure (default: the one that --inputs fit, or the first)")
    flag(parser, "--in-flight N", "how many requests run at once in a stream (default: the plan's)", type=int)
    shared_flags.add_executor_flags(parser)
    shared_flags.add_bundle_flags(parser)


def compile(parser: ArgumentParser) -> None:  # noqa: A001
    """Compile a bundle's pieces for their chips, so that it starts without compiling."""
    flag(parser, "--out DIR", "the new bundle: a folder or a .zip", required=True)
    flag(parser, "--separate-weights", "give each variant its own weights, as QNN's simulator needs")
    shared_flags.add_bundle_flags(parser)


def export(parser: ArgumentParser) -> None:
    """Join a bundle into one ONNX model, which a stock onnxruntime session runs as planned.

    It loads the model as an app would, and writes nothing unless the placement and the outputs are the bundle's.
    """
    flag(parser, "--out PATH", "NAME.onnx, with its settings in NAME.session.json; for genai, a folder", required=True)
    flag(parser, "--format onnx|genai", "one model (the default), or a decoder's pipeline for onnxruntime-genai")
    flag(parser, "--model-dir DIR", "for genai: the folder with the model's config.json and tokenizer")
    _add_samples_flag(parser)
    shared_flags.add_bundle_flags(parser)


def explain(parser: ArgumentParser) -> None:
    """Say why each node is where it is, and what would make the plan better."""
    flag(parser, "bundle DIR", "the bundle: a folder or a .zip")
    flag(parser, "node NODE", "explain only this node, operator or glob, with no advice", nargs="?")
    flag(parser, "--json", "print JSON, with every node's reasons")
    flag(parser, "--all", "print every list in full")
    flag(parser, "--variant NAME", "explain only this variant")
    advice = parser.add_mutually_exclusive_group()
    flag(advice, "--no-advice", "give only the reasons, which is quicker", dest="advice", action="store_false")
    flag(advice, "--replan N", "check the N most promising suggestions with a full search", type=int)


def report(parser: ArgumentParser) -> None:
    """Write a plan's report as one self-contained HTML file, or its graph as DOT."""
    flag(parser, "bundle DIR", "the bundle: a folder or a .zip")
    flag(parser, "--out REPORT.html", "the file to write, or - for standard output", type=Path, required=True)
    flag(parser, "--format html|dot", "default: dot for a name that ends in .dot or .gv, and otherwise html")
    flag(parser, "--nodes", "for DOT: draw every node, in a cluster for its subgraph")
    flag(parser, "--variant NAME", "the variant to show in full (default: the first, and in DOT all)")
    flag(parser, "--title TITLE", "what the report calls the model (default: the bundle's name)")


def compare(parser: ArgumentParser) -> None:
    """Run every partitioner on one model, and print one table.

    It writes no bundle. Exit status: 0 done; 2 bad input; 3 none of them found a plan.
    """
    shared_flags.add_model_flags(parser)
    flag(parser, "--json", "print JSON in place of the table")
    flag(parser, "--partitioner FILE.py:Class...", "include your own partitioner")
    shared_flags.add_provider_option_flag(parser)
    add_declared_flags(parser, RequestKeywords)


def sweep(parser: ArgumentParser) -> None:
    """Plan a model on many settings of its devices, and find the least hardware that meets the gates.

    It writes no bundle. If --max-period-ms is the only limit on time, the default objective is throughput. Exit
    status: 0 done, whether or not any point meets the gates; 2 bad input.
    """
    shared_flags.add_model_flags(parser)
    add_declared_flag(parser, declared_options(SweepOptions)["vary"], required=True)
    flag(parser, "--out FILE.html", "also write a page with a plot, which works offline")
    flag(parser, "--json", "print JSON in place of the table")
    flag(parser, "--partitioner NAME", "as for partition, but the default is cost-based")
    shared_flags.add_provider_option_flag(parser)
    add_declared_flags(parser, RequestKeywords, Gates)


def diff(parser: ArgumentParser) -> None:
    """Say which nodes moved between two plans, and what that cost.

    Nodes are matched by structure, so the exporter may have renamed them. The exit status is 0 whether or not the
    plans differ: `partita partition --baseline` is the gate.
    """
    flag(parser, "before A", "the earlier bundle: a folder or a .zip")
    flag(parser, "after B", "the later bundle")
    flag(parser, "--json", "print JSON, with every node that changed")
    flag(parser, "--all", "print every list in full")


def probe(parser: ArgumentParser) -> None:
    """Ask the devices' providers about a model, check its accuracy, and write a devices file that needs no provider.

    Give it the shapes, the samples and the planning options that `partita partition` will get, so that it tests the
    same pieces.
    """
    shared_flags.add_model_flags(parser)
    flag(parser, "--out FILE", "the devices file to write, as YAML", required=True)
    flag(parser, "--json", "print JSON in place of the table")
    _add_partitioner_flag(parser)
    shared_flags.add_provider_option_flag(parser)
    add_declared_flags(parser, RequestKeywords)


def profile(parser: ArgumentParser) -> None:
    """Measure what an ONNX model's nodes and cuts cost on this machine, and write a cost table.

    Pass the table to `partita partition --costs`, with the same devices and shapes. Run it on an idle machine.
    """
    shared_flags.add_model_flags(parser)
    flag(parser, "--out COSTS.json", "the cost table to write", required=True)
    flag(parser, "--inputs IN.npz", "the inputs, whose shapes fix dynamic dimensions (default: generated ones)")
    flag(parser, "--seconds S", "how long to measure each runtime (default: 3)", type=float)
    flag(parser, "--custom-ops LIBRARY...", "a shared library of custom operators")
    shared_flags.add_provider_option_flag(parser)
    flag(parser, "--json", "print what was measured as JSON")
    add_declared_flags(parser, InputOptions, CacheKeywords)


def costs(parser: ArgumentParser) -> None:
    """Merge cost tables, or make one from a profile of a real device."""
    actions = parser.add_subparsers(metavar="merge|import", required=True)
    summary = "Merge tables into one that keeps the fastest of each time."
    merging = actions.add_parser("merge", help=summary, description=summary, allow_abbrev=False)
    flag(merging, "tables TABLE", "a cost table", nargs="+")
    summary = "Make a table from the JSON file of onnxruntime's enable_profiling, or of trtexec's --exportProfile."
    importing = actions.add_parser("import", help=summary, description=summary, allow_abbrev=False)
    flag(importing, "profile PROFILE", "the profile")
    flag(importing, "--model MODEL", "the ONNX model that was profiled", required=True)
    flag(importing, "--kind NAME", "the kind, or name, of the devices that the table is for", required=True)
    flag(importing, "--provider NAME", "whose times to take, where several providers ran")
    add_declared_flags(importing, InputOptions)
    for action in (merging, importing):
        flag(action, "--out COSTS.json", "the table to write", required=True)
        flag(action, "--json", "print what it holds as JSON")


JOBS = (partition, verify, run, bench, compile, export, explain, report, compare, sweep, diff, probe, profile, costs)
