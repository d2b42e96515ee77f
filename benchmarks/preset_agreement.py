"""How often the qnn-htp and webgpu presets disagree with their providers, on ONNX's node tests and on real models.

python -m benchmarks.preset_agreement [PRESET...] [--only node-tests|models] [--list]

It needs the providers' packages, and for webgpu a Vulkan driver. A provider takes a case if it loads with the CPU
forbidden.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import compress
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from benchmarks.real_models import download
from partita import PartitaError
from partita.basics.progress import no_progress
from partita.devices.devices_file import devices_from
from partita.devices.support import Support
from partita.modelgraph.graph import Node
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.model_reader import read_model
from partita.runtime.providers import find_provider
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import forbid_cpu, open_session
from tests.support.command import partition

RUNTIMES = {
    "qnn-htp": Runtime(provider="qnn", options={"soc_model": "57"}, fuser="none", threads=1),
    "webgpu": Runtime(provider="webgpu", fuser="none", threads=1),
}
# The tests use each operator's newest opset, which exporters don't write yet and onnxruntime may not load.
COMMON_OPSET = 21
MINILM = ["--dim", "batch_size=1", "--dim", "sequence_length=16"]
MODELS = {"minilm": MINILM, "minilm-quantized": MINILM, "piper": ["--shape", "input=1x16", "--dim", "batch_size=1"]}


def node_tests() -> Iterator[tuple[str, onnx.ModelProto]]:
    """Each test of one node: as it is, with all inputs but the first as weights, and both at an older opset."""
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        if len(test.model.graph.node) != 1 or "_expanded" in test.name:
            continue
        forms = {test.name: test.model}
        inputs = test.data_sets[0][0]
        if len(inputs) > 1 and all(isinstance(each, np.ndarray | np.generic | onnx.TensorProto) for each in inputs):
            forms[f"{test.name} with weights"] = with_weights(test.model, inputs)
        for name, model in forms.items():
            yield name, model
            if older := at_common_opset(model):
                yield f"{name} at opset {COMMON_OPSET}", older


def with_weights(original: onnx.ModelProto, inputs: list) -> onnx.ModelProto:
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for declared, value in list(zip(model.graph.input, inputs, strict=True))[1:]:
        weight = model.graph.initializer.add()
        weight.CopyFrom(value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(np.array(value)))
        weight.name = declared.name
    del model.graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    return model


def at_common_opset(original: onnx.ModelProto) -> onnx.ModelProto | None:
    if original.opset_import[0].domain or original.opset_import[0].version <= COMMON_OPSET:
        return None
    model = onnx.ModelProto.FromString(original.SerializeToString())
    model.opset_import[0].version, model.ir_version = COMMON_OPSET, 10
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    return model


def loads(path: Path, preset: str | None) -> bool:
    runtime = RUNTIMES[preset] if preset else Runtime(fuser="none", threads=1)
    # A provider that is missing must not pass for one that refuses.
    find_provider(runtime.provider)
    try:
        open_session(path, runtime, adjust=forbid_cpu if preset else None)
    except Exception:
        return False
    return True


def answers(paths: list[Path], preset: str | None) -> list[bool]:
    """In a child process. A case that crashes it counts as refused."""
    found: list[bool] = []
    while len(found) < len(paths):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            try:
                for path in paths[len(found) :]:
                    found.append(pool.submit(loads, path, preset).result())  # noqa: PERF401
            except BrokenProcessPool:
                found.append(False)
    return found


def judged_cases(folder: Path) -> dict[Path, tuple[Node, ...]]:
    """The cases that load on the CPU. One that Partita folds to a constant asks no preset anything."""
    paths = []
    for name, model in node_tests():
        paths.append(folder / f"{name}.onnx")
        onnx.save(model, paths[-1])
    cases = {}
    for path in compress(paths, answers(paths, None)):
        with suppress(PartitaError):
            cases[path] = read_model(path, ReadOptions(), no_progress).graph.nodes
    return {path: nodes for path, nodes in cases.items() if nodes}


def compare(preset: str, cases: dict[Path, tuple[Node, ...]], in_full: bool) -> None:
    support = Support(devices_from(preset).devices[0])
    refusals = {path: next(filter(None, map(support.refusal, nodes)), None) for path, nodes in cases.items()}
    accepted = [path for path in cases if refusals[path] is None]
    taken = dict.fromkeys(compress(cases, answers(list(cases), preset)))
    too_lenient = [path for path in accepted if path not in taken]
    too_strict = {path: refusal for path in taken if (refusal := refusals[path])}
    unlisted = Counter(refusal.op for refusal in too_strict.values() if refusal.kind == "operator")
    print(
        f"{preset}, {len(cases):,} cases: the provider refuses {len(too_lenient)} of the {len(accepted):,} that the "
        f"preset accepts ({len(too_lenient) / len(accepted):.1%}). The preset refuses {len(too_strict)} of the "
        f"{len(taken):,} that the provider takes ({len(too_strict) / len(taken):.1%}), {unlisted.total()} of them for "
        "an operator that it doesn't list."
    )
    if in_full:
        for path in too_lenient:
            print(f"  only the preset: {path.stem}")
        for path, refusal in too_strict.items():
            print(f"  only the provider: {path.stem}: {refusal.message}")


def load_pieces(preset: str, model: str, folder: Path) -> None:
    """A check apart from the node tests, which the presets' conditions were tuned on."""
    bundle = folder / f"{model}-{preset}"
    subgraphs = partition(download(model), preset, bundle, "--min-sqnr-db=none", *MODELS[model])["subgraphs"]
    pieces = [subgraph for subgraph in subgraphs if subgraph["device"] == preset]
    loaded = answers([bundle / piece["file"] for piece in pieces], preset)
    nodes = [sum(len(subgraph["nodes"]) for subgraph in some) for some in (pieces, subgraphs)]
    print(f"{preset}, {model}: {sum(loaded)} of {len(pieces)} pieces load, with {nodes[0]:,} of {nodes[1]:,} nodes.")
    for piece in compress(pieces, (not each for each in loaded)):
        print(f"  refused: {piece['file']} ({', '.join(sorted(set(piece['ops'])))})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(RUNTIMES))
    parser.add_argument("--only", choices=["node-tests", "models"])
    parser.add_argument("--list", action="store_true", help="name each disagreement on a node test")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = {} if arguments.only == "models" else judged_cases(Path(folder))
        for preset in arguments.presets:
            if cases:
                compare(preset, cases, arguments.list)
            for model in () if arguments.only == "node-tests" else MODELS:
                load_pieces(preset, model, Path(folder))


if __name__ == "__main__":
    main()
