"""Partitions and offloaded work on Qualcomm's NPU: onnxruntime with QNN alone, Partita, and Partita with --rewrite.

    python -m benchmarks.asking [MODEL...]

It needs the extra `qnn`. Every NPU piece is loaded again here with the CPU forbidden, and its partitions are counted.
Accuracy is left to `benchmarks.accuracy`.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

import partita
from benchmarks.real_models import download
from benchmarks.rewrite_models import resnet_18
from partita.bundles.opened_plan import open_plan
from partita.modelgraph.graph import Graph
from partita.runtime.assignments import assignment_of
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import forbid_cpu, open_session

QNN = {"provider": "qnn", "options": {"soc_model": "57"}}
DEVICES = [{"name": "npu", "ask_provider": True, "runtime": QNN}, {"name": "cpu", "ops": "*"}]
SHAPES = {
    "minilm-fixed": dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128)),
    "minilm-dynamic": {},
    "resnet": {},
    "resnet-qdq": {},
    "piper-fixed": {"input": (1, 32), "input_lengths": (1,)},
    "piper-dynamic": {},
}


class Images(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._images = iter(np.random.default_rng(0).normal(size=(4, 1, 3, 224, 224)).astype(np.float32))

    def get_next(self) -> dict | None:
        return next(({"x": image} for image in self._images), None)


def save_model(name: str, path: Path) -> None:
    """Both sides get this one file, with its inputs' shapes written into it."""
    model = resnet_18() if name.startswith("resnet") else onnx.load(download(name.partition("-")[0]))
    for tensor, shape in SHAPES[name].items():
        make_input_shape_fixed(model.graph, tensor, list(shape))
    onnx.save(model, path)
    if name.endswith("qdq"):
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(path, path, Images(), activation_type=unsigned, weight_type=unsigned)


def offloaded(graph: Graph, on_cpu: set[str]) -> str:
    left = sum(node.flops for node in graph.nodes if node.name in on_cpu)
    return f"{1 - left / sum(node.flops for node in graph.nodes):.1%}"


def original_names(name: str) -> Iterator[str]:
    """onnxruntime names a node that it makes after one that it replaces."""
    yield name
    yield re.sub(r"(/\w*Fusion/?)?(_token_\d+)*$", "", name)


def alone(model: Path, graph: Graph, fuser: str) -> str:
    """Nodes that optimization removes count as offloaded."""
    try:
        assignment = assignment_of(open_session(model, Runtime(**QNN, fuser=fuser), alone=True))
    except Exception:  # onnxruntime's errors have no common class.
        return "fails to load"
    on_cpu = {name for node in assignment.declined for name in original_names(node.name)}
    return f"{len(assignment.partitions)} ({offloaded(graph, on_cpu)})"


def with_partita(model: Path, bundle: Path, **options: object) -> str:
    plan = partita.partition(model, DEVICES, out=bundle, min_sqnr_db="none", **options)
    pieces = [bundle / subgraph.file for subgraph in plan.subgraphs if subgraph.device == "npu"]
    partitions = sum(
        len(assignment_of(open_session(each, Runtime(**QNN), adjust=forbid_cpu)).partitions) for each in pieces
    )
    on_cpu = {name for subgraph in plan.subgraphs if subgraph.device == "cpu" for name in subgraph.nodes}
    return f"{partitions} ({offloaded(open_plan(bundle).problem.graph, on_cpu)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(SHAPES)} (default: all)")
    rows = ["| model | QNN alone, optimization off | QNN alone | Partita | Partita, `--rewrite` |", "| --- " * 5 + "|"]
    for name in parser.parse_args().models or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            model, plain, rewritten = (Path(folder, each) for each in ("model.onnx", "plain", "rewritten"))
            save_model(name, model)
            shapes = SHAPES[name]
            ours = [
                with_partita(model, plain, shape=shapes),
                with_partita(model, rewritten, shape=shapes, rewrite=True),
            ]
            graph = open_plan(plain).problem.graph
            rows.append(f"| {' | '.join([name, alone(model, graph, 'none'), alone(model, graph, 'all'), *ours])} |")
            print(rows[-1], flush=True)
    # QNN prints as it compiles.
    print("", *rows, sep="\n")


if __name__ == "__main__":
    main()
