"""How many broken bundles `verify` fails with its made-up inputs, of those whose outputs change on real inputs.

python -m benchmarks.verify_mutations [--models minilm resnet decoder piper] [--seeds 0:200] [--log FILE]

An output has changed if its shape has, or if the error's norm is over a thousandth of its own (60 dB). The whole model
runs once for all mutations, and the check is `verify`'s own, without the files' hashes and the search for the culprit.
It needs `pip install "tokenizers<1" safetensors pillow scikit-image`.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, numpy_helper

import partita
from benchmarks.mutated_models import SUBJECTS
from partita.basics.progress import no_progress
from partita.bundles.bundle import Bundle, open_bundle
from partita.execution.executor import Executor
from partita.execution.run_settings import engine_options
from partita.execution.verification.bundle_check import BundleCheck
from partita.execution.verification.criteria import UserCriteria
from partita.execution.verification.expected import Expected

_CHANGE, _TARGET = 1e-3, 0.98
_OTHER_OPERATOR = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Relu": "Abs", "Tanh": "Sigmoid", "Erf": "Tanh"}


def _weights(graph: GraphProto) -> list[TensorProto]:
    return [each for each in graph.initializer if each.data_type == TensorProto.FLOAT]


def _times(weight: TensorProto, factor: float | np.ndarray) -> str:
    weight.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(weight) * factor, "f"), weight.name))
    return weight.name


def zero_weight(graph: GraphProto, dice: Random) -> str:
    return _times(dice.choice(_weights(graph)), 0)


def scale_weight(graph: GraphProto, dice: Random) -> str:
    return _times(dice.choice(_weights(graph)), dice.choice((-1, 0.5, 0.9, 0.99, 1.01, 1.1, 2)))


def zero_channel(graph: GraphProto, dice: Random) -> str:
    weight = dice.choice([each for each in _weights(graph) if each.dims])
    return _times(weight, np.arange(weight.dims[-1]) != dice.randrange(weight.dims[-1]))


def swap_weights(graph: GraphProto, dice: Random) -> str:
    first = dice.choice(_weights(graph))
    second = dice.choice([each for each in _weights(graph) if each.dims == first.dims and each.name != first.name])
    first.name, second.name = second.name, first.name
    return f"{first.name}, {second.name}"


def zero_embedding_rows(graph: GraphProto, dice: Random) -> str:
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    weight = dice.choice([each for each in _weights(graph) if each.name in tables and len(each.dims) == 2])
    rows, share = weight.dims[0], dice.choice((0.02, 0.1, 0.5, 0.9))
    is_zeroed = (np.arange(rows) - dice.randrange(rows)) % rows < share * rows
    if dice.random() < 0.3:
        dice.shuffle(is_zeroed)
    return f"{share:.0%} of {_times(weight, ~is_zeroed[:, None])}"


def drop_mask(graph: GraphProto, dice: Random) -> str:
    """The piece reads ones for the mask, or a length that is beyond all."""
    name = dice.choice([each.name for each in graph.input if each.name in ("attention_mask", "input_lengths")])
    for node in graph.node:
        node.input[:] = ["unmasked" if each == name else each for each in node.input]
    graph.initializer.append(numpy_helper.from_array(np.array(1 if "mask" in name else 10**6), "least"))
    graph.node.insert(0, onnx.helper.make_node("Sub", [name, name], ["no_mask"]))
    graph.node.insert(1, onnx.helper.make_node("Add", ["no_mask", "least"], ["unmasked"]))
    return name


def cross_tensors(graph: GraphProto, dice: Random) -> str:
    """Two inputs of the piece change places, or else the operands of a node for which their order matters."""
    pairs = [(a, b) for a in graph.input for b in graph.input if a.name < b.name and a.type == b.type]
    if pairs and dice.random() < 0.7:
        first, second = (each.name for each in dice.choice(pairs))
        for node in graph.node:
            node.input[:] = [{first: second, second: first}.get(each, each) for each in node.input]
        return f"{first}, {second}"
    node = dice.choice([each for each in graph.node if each.op_type in ("Sub", "Div", "Concat", "Where")])
    node.input[-2:] = node.input[-2:][::-1]
    return node.name


def change_attribute(graph: GraphProto, dice: Random) -> str:
    names = ("alpha", "axis", "pads")
    node, attribute = dice.choice([(n, a) for n in graph.node for a in n.attribute if a.name in names])
    if attribute.name == "pads":
        attribute.ints[len(attribute.ints) // 2] += attribute.ints[0]
        attribute.ints[0] = 0
    attribute.f, attribute.i = 2 * attribute.f, attribute.i - 1
    for unused in {"f", "i"} - {{"alpha": "f", "axis": "i"}.get(attribute.name)}:
        attribute.ClearField(unused)
    return f"{attribute.name} of {node.name}"


def change_operator(graph: GraphProto, dice: Random) -> str:
    node = dice.choice([each for each in graph.node if each.op_type in _OTHER_OPERATOR])
    node.op_type = _OTHER_OPERATOR[node.op_type]
    return node.name


MUTATIONS = {
    **dict.fromkeys((zero_weight, scale_weight, swap_weights, zero_channel, cross_tensors, change_attribute), 3),
    change_operator: 2,
    zero_embedding_rows: 8,
    drop_mask: 2,
}
"""How often each is drawn. The last two fit only one piece, so most of their draws are lost."""


def mutated(bundle: Bundle, dice: Random) -> tuple[Path, bytes, str]:
    """A piece's file, its new content, and what was changed."""
    subgraphs = bundle.plan.subgraphs
    while True:
        (subgraph,) = dice.choices(subgraphs, [len(each.nodes) for each in subgraphs])
        piece = onnx.load(bundle.folder / subgraph.file)
        (mutation,) = dice.choices(list(MUTATIONS), list(MUTATIONS.values()))
        try:
            what = f"{mutation.__name__}: {mutation(piece.graph, dice)}"
        except IndexError:  # The piece has nothing of that kind to choose from.
            continue
        return bundle.folder / subgraph.file, piece.SerializeToString(), what


def _has_changed(got: np.ndarray, wanted: np.ndarray) -> bool:
    return got.shape != wanted.shape or not np.linalg.norm(got - wanted) <= _CHANGE * np.linalg.norm(wanted)


def outcomes(name: str, seeds: range, folder: Path) -> Iterator[dict]:
    subject = SUBJECTS[name](folder)
    devices = [{"name": "npu", "ops": subject.accelerated}, {"name": "cpu", "ops": "*"}]
    partita.partition(subject.model, devices, out=folder / "bundle", **subject.options)
    with open_bundle(folder / "bundle") as bundle:
        as_run = engine_options(bundle.plan)
        check = BundleCheck(bundle, Expected(subject.model, bundle.plan, [], "none", []), UserCriteria(), no_progress)
        right = check.verdict(as_run)
        if not right.matches or right.not_shown:
            raise SystemExit(f"verify fails the right bundle of {name}.")

        def real_outputs() -> dict[str, np.ndarray]:
            with Executor(bundle, replace(as_run, is_seeded=True)) as executor:
                return executor.run(subject.feed)

        def outcome() -> str:
            try:
                got = real_outputs()
            except partita.PartitaError:
                return "doesn't run"
            if not any(_has_changed(got[output], value) for output, value in wanted.items()):
                return "no change"
            return "missed" if check.verdict(as_run).matches else "caught"

        wanted = real_outputs()
        for seed in seeds:
            path, content, what = mutated(bundle, Random(f"{name} {seed}"))
            kept = path.rename(folder / "kept")
            path.write_bytes(content)
            yield {"model": name, "seed": seed, "outcome": outcome(), "mutation": what}
            kept.replace(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--seeds", default="0:200")
    parser.add_argument("--log", type=argparse.FileType("a"), help="gets a line for each mutation")
    arguments = parser.parse_args()
    total = Counter()
    for name in arguments.models:
        counts = Counter()
        with tempfile.TemporaryDirectory() as scratch:
            for entry in outcomes(name, range(*map(int, arguments.seeds.split(":"))), Path(scratch)):
                counts[entry["outcome"]] += 1
                if arguments.log:
                    print(json.dumps(entry), file=arguments.log, flush=True)
                if entry["outcome"] == "missed":
                    print(f"missed: {name} {entry['seed']}, {entry['mutation']}")
        print(f"{name}: {dict(counts)}", flush=True)
        total += counts
    changed = total["caught"] + total["missed"]
    print(f"verify caught {total['caught']} of the {changed} that change an output, of {total.total()} mutations.")
    return 0 if total["caught"] >= _TARGET * changed else 1


if __name__ == "__main__":
    sys.exit(main())
