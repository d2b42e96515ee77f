"""Whether plans for Qualcomm's NPU are right on its simulator, on real inputs that planning didn't see.

    python -m benchmarks.accuracy EXPORTS [ROW...] [--planned asking|preset] [--emulated] [--judged N] [--keep DIR]
    python -m benchmarks.accuracy EXPORTS [ROW...] --cost

It needs the extra `qnn`, and the packages that `accuracy_inputs.py` names. MiniLM and Piper are downloaded. Make the
other models in the folder EXPORTS, with `pip install optimum-onnx onnxruntime pillow` in an environment of its own:

    optimum-cli export onnx -m google/flan-t5-small --task text2text-generation --no-post-process flan-t5-small
    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct --task text-generation-with-past smollm2
    optimum-cli export onnx -m openai/whisper-small --no-post-process whisper-small
    optimum-cli export onnx -m facebook/dinov2-small dinov2-small
    optimum-cli export onnx -m microsoft/resnet-50 resnet-50

Each model has eight inputs. Planning sees the first four where a row has `--samples`, and otherwise none. The others
judge the bundle, through its executor, against onnxruntime on the whole model. The exit status is 1 if a row fails.

`--cost` needs no QNN. It plans from the preset, with and without regard to accuracy, and gives the difference in CPU
time as a number of runs of the model for each sample.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.utils
import onnxruntime

import partita
from benchmarks import accuracy_inputs as inputs
from benchmarks.accuracy_inputs import Feed
from benchmarks.asking import QNN
from benchmarks.real_models import MODELS, download
from partita.accuracy.emulation.narrowing import narrowed_model
from partita.devices.number_types import emulated_types
from partita.planning.plan import Plan, PlanFigures

CPU = {"name": "cpu", "ops": "*"}
DEVICES = {
    "asking": [{"name": "npu", "ask_provider": True, "runtime": QNN}, CPU],
    "preset": [{"name": "npu", "preset": "qnn-htp", "runtime": QNN}, CPU],
}
SEEN = 4


@dataclass(frozen=True)
class Row:
    """A model, how it is planned, and what the plan must reach."""

    model: Callable[[], Path]
    feeds: Callable[[], Iterable[Feed]]
    rewrite: bool = True
    with_samples: bool = False
    least_db: float = 30
    least_offloaded: float = 0
    most_pieces: float = math.inf
    keeps_plan: bool = False
    """Whether it may have only as many pieces as without regard to accuracy."""
    has_tokens: bool = False
    """Whether the likeliest token must be the same at every position."""


def rows_in(exports: Path, folder: Path) -> dict[str, Row]:
    def export(name: str) -> Callable[[], Path]:
        return lambda: exports / name

    def vocoder() -> Path:
        onnx.utils.extract_model(download("piper"), folder / "vocoder.onnx", [inputs.VOCODER_INPUT], ["output"])
        return folder / "vocoder.onnx"

    t5 = Row(export("flan-t5-small/encoder_model.onnx"), partial(inputs.tokens, exports / "flan-t5-small", 32))
    prompts, sentences = partial(inputs.prompts, exports / "smollm2", 16), partial(inputs.tokens, MODELS["minilm"][0])
    return {
        "flan-t5": replace(t5, rewrite=False, least_offloaded=0.9),
        "flan-t5-rewritten": replace(t5, most_pieces=2),
        "smollm2": Row(export("smollm2/model.onnx"), prompts, most_pieces=2, has_tokens=True),
        "piper": Row(partial(download, "piper"), inputs.phonemes, with_samples=True, least_db=20),
        "vocoder": Row(vocoder, inputs.vocoder_frames, with_samples=True, least_db=50),
        "whisper": Row(export("whisper-small/encoder_model.onnx"), inputs.spectrograms),
        "dinov2": Row(export("dinov2-small/model.onnx"), inputs.photographs),
        "minilm": Row(partial(download, "minilm"), partial(sentences, 32, types=True), rewrite=False, keeps_plan=True),
        "resnet": Row(export("resnet-50/model.onnx"), inputs.photographs, rewrite=False, keeps_plan=True),
    }


def options_of(row: Row, feeds: list[Feed]) -> dict:
    shapes = {name: value.shape for name, value in feeds[0].items()}
    return {"shape": shapes, "rewrite": row.rewrite, "samples": feeds[:SEEN] if row.with_samples else None}


def run_by_name(session: onnxruntime.InferenceSession, feed: Feed) -> Feed:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))


def on_the_simulator(bundle: Path, feeds: list[Feed]) -> Iterator[Feed]:
    with partita.Executor.open(bundle) as executor:
        yield from map(executor.run, feeds)
        assert not executor.declined, "QNN left nodes to the CPU."


def emulated(bundle: Path, feeds: list[Feed]) -> list[Feed]:
    plan, tensors = partita.load_plan(bundle), [dict(feed) for feed in feeds]
    npu, settings = plan.instances[0], onnxruntime.SessionOptions()
    # An output would keep its piece's whole arena alive.
    settings.enable_cpu_mem_arena = False
    for subgraph in plan.subgraphs:
        piece = onnx.load(bundle / subgraph.file)
        if subgraph.device == "npu":
            piece = narrowed_model(piece, emulated_types(npu.computes_in, npu.runtime))
        session = onnxruntime.InferenceSession(piece.SerializeToString(), settings)
        for known in tensors:
            known |= run_by_name(session, {name: known[name] for name in subgraph.input_names})
    return tensors


def sqnr_db(got: np.ndarray, wanted: np.ndarray) -> float:
    """Written apart from Partita's own comparison, which it judges."""
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return -math.inf
    signal, noise = (np.square(each, dtype=float).sum() for each in (wanted, got - wanted))
    return 10 * math.log10(signal / noise) if noise else math.inf


def token_gaps(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """At each position, how far the whole model puts the bundle's likeliest token below its own."""
    chosen = np.take_along_axis(wanted, got.argmax(-1, keepdims=True), -1)
    return wanted.max(-1).ravel() - chosen.ravel()


def judged(row: Row, plan: Plan, pairs: list[tuple[Feed, Feed]]) -> list[str]:
    """The last columns of a row, from the bundle's and the whole model's outputs for each feed."""
    worst = min(sqnr_db(got[name], wanted[name]) for got, wanted in pairs for name in wanted)
    offloaded, pieces = PlanFigures.of(plan).offloaded, plan.instances[0].subgraphs
    faults = {
        f"under {row.least_db} dB": worst < row.least_db,
        f"under {row.least_offloaded:.0%}": offloaded < row.least_offloaded,
        "pieces": not 0 < pieces <= row.most_pieces,
    }
    if row.has_tokens:
        gaps = np.concatenate([token_gaps(got["logits"], wanted["logits"]) for got, wanted in pairs])
        faults[f"{np.count_nonzero(gaps)} of {gaps.size} tokens, by up to {gaps.max():.3f} in logits"] = gaps.any()
    failed = ", ".join(fault for fault, is_found in faults.items() if is_found)
    claimed = min(plan.accuracy.sqnr_db.values())
    figures = [str(pieces), str(len(plan.subgraphs) - pieces), f"{offloaded:.1%}", f"{claimed:.1f}", f"{worst:.1f}"]
    return [*figures, f"FAILED: {failed}" if failed else "passed"]


def accuracy_lines(name: str, row: Row, folder: Path, arguments: argparse.Namespace) -> Iterator[list[str]]:
    model, feeds = row.model(), list(row.feeds())
    unseen = feeds[SEEN:][: arguments.judged]
    wanted = list(map(partial(run_by_name, onnxruntime.InferenceSession(model)), unseen))
    # The default limit is a floor for every model, and a row that wants more must ask for it.
    options = options_of(row, feeds) | {"min_sqnr_db": row.least_db if row.least_db > 30 else None}
    for way in arguments.planned or DEVICES:
        bundle, began = folder / f"{name}-{way}", time.perf_counter()
        plan = partita.partition(model, DEVICES[way], out=bundle, **options)
        seconds = time.perf_counter() - began
        if row.keeps_plan:
            unchecked = partita.partition(model, DEVICES[way], **options | {"min_sqnr_db": "none"})
            row = replace(row, most_pieces=unchecked.instances[0].subgraphs)
        got = (emulated if arguments.emulated else on_the_simulator)(bundle, unseen)
        yield [name, way, f"{seconds:.0f}", *judged(row, plan, list(zip(got, wanted, strict=True)))]


def cpu_seconds(work: Callable[[], object]) -> float:
    """The least of three."""
    times = []
    for _ in range(3):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def cost_lines(name: str, row: Row) -> Iterator[list[str]]:
    model, feeds = row.model(), list(row.feeds())
    settings = onnxruntime.SessionOptions()
    # More threads would spin while they wait, which counts as CPU time.
    settings.intra_op_num_threads = 1
    load = partial(onnxruntime.InferenceSession, model, settings)
    session = load()
    run = cpu_seconds(lambda: [session.run(None, feed) for feed in feeds]) / len(feeds)
    plan = partial(partita.partition, model, DEVICES["preset"], **options_of(row, feeds))
    without = cpu_seconds(partial(plan, min_sqnr_db="none"))
    one, every = (cpu_seconds(partial(plan, samples=samples)) for samples in (feeds[:1], feeds))
    in_all, each_more = (every - without) / len(feeds) / run, (every - one) / (len(feeds) - 1) / run
    seconds = (run, cpu_seconds(load), without, every)
    yield [name, *(f"{each:.3f}" for each in seconds), f"{in_all:.1f}", f"{each_more:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exports", type=Path, metavar="EXPORTS")
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows_in(Path(), Path()))} (default: all)"
    )
    parser.add_argument("--planned", choices=DEVICES, action="append", help="default: both")
    parser.add_argument("--emulated", action="store_true", help="judge on the emulation, and not on the simulator")
    parser.add_argument("--judged", type=int, metavar="N", help="judge on fewer inputs, which is quicker")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the bundles in this folder")
    parser.add_argument("--cost", action="store_true", help="measure what the check costs")
    arguments = parser.parse_args()
    if arguments.cost:
        heads = ["a run, s", "a load, s", "unchecked, s", "8 samples, s", "runs a sample", "runs for one more"]
    else:
        heads = ["planned", "planning, s", "NPU pieces", "CPU pieces", "offloaded", "plan's dB", "unseen dB", "verdict"]
    table = [f"| {' | '.join(['row', *heads])} |", "| --- " * (len(heads) + 1) + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        rows = rows_in(arguments.exports, Path(scratch))
        if unknown := set(arguments.rows) - rows.keys():
            parser.error(f"There is no row {', '.join(sorted(unknown))}.")
        lines_of = partial(accuracy_lines, folder=arguments.keep or Path(scratch), arguments=arguments)
        for name in arguments.rows or rows:
            for line in (cost_lines if arguments.cost else lines_of)(name, rows[name]):
                table.append(f"| {' | '.join(line)} |")
                print(table[-1], flush=True)
    # QNN prints as it compiles.
    print("", *table, sep="\n")
    sys.exit(any("FAILED" in line for line in table))


if __name__ == "__main__":
    main()
