"""Imports onnxruntime's own profiles of real models, and compares each prediction with the run that was profiled.

    python -m benchmarks.imported_profiles [MODEL.onnx[:DIM=SIZE,...] ...]

MiniLM is always run: dynamic, with fixed sizes, and quantized to the QDQ form. Add a ResNet and a decoder as arguments.
Sessions have onnxruntime's defaults, on one thread. Profiled and plain runs take turns. A profiled run also has the
time that the profiler takes between kernels, which a table leaves out.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

import partita
from benchmarks.real_models import download, inputs_for
from partita.basics.text_tables import text_table

MINILM_SIZES = {"batch_size": 1, "sequence_length": 128}


class OneSample(CalibrationDataReader):
    def __init__(self) -> None:
        self._samples = iter([inputs_for("minilm", MINILM_SIZES["sequence_length"])])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._samples, None)


def minilm_forms(folder: Path) -> Iterator[tuple[Path, dict[str, int]]]:
    dynamic, fixed, qdq = (folder / f"minilm-{form}.onnx" for form in ("dynamic", "fixed", "qdq"))
    model = onnx.load(download("minilm"))
    onnx.save(model, dynamic)
    yield dynamic, MINILM_SIZES
    for name, size in MINILM_SIZES.items():
        make_dim_param_fixed(model.graph, name, size)
    onnx.save(model, fixed)
    yield fixed, {}
    quantize_static(fixed, qdq, OneSample(), op_types_to_quantize=["MatMul", "Add", "Gather"])
    yield qdq, {}


def session_of(model: Path, profile: Path | None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling = profile is not None
    options.profile_file_prefix = str(profile)
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def measure(model: Path, sizes: dict[str, int], runs: int, folder: Path) -> list[str]:
    profiled, plain = session_of(model, folder / "profile"), session_of(model, None)
    feed = {
        each.name: np.ones([sizes.get(size, size) for size in each.shape], "i8" if "int64" in each.type else "f4")
        for each in plain.get_inputs()
    }
    plain_ms = []
    for _ in range(runs):
        profiled.run(None, feed)
        start = time.perf_counter()
        plain.run(None, feed)
        plain_ms.append(1e3 * (time.perf_counter() - start))
    profile = Path(profiled.end_profiling())
    del profiled, plain
    kernels_ms, profiled_ms = [0.0], []
    for event in json.loads(profile.read_text()):
        if event["cat"] == "Node":
            kernels_ms[-1] += event["dur"] / 1e3
        elif event["name"] == "model_run":
            profiled_ms.append(event["dur"] / 1e3)
            kernels_ms.append(0.0)
    start = time.perf_counter()
    table = partita.costs(profile=profile, model=model, kind="cpu", dim=sizes)
    seconds = time.perf_counter() - start
    plan = partita.partition(model, [{"name": "cpu", "ops": "*"}], dim=sizes, costs=[table])
    predicted = plan.predicted.latency_ms
    row = [model.name, plan.predicted.basis, f"{seconds:.1f}", f"{predicted:.1f}"]
    for times in (kernels_ms[:-1], profiled_ms, plain_ms):
        median = statistics.median(times[1:])
        row += [f"{median:.1f}", f"{predicted / median - 1:+.1%}"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--runs", type=int, default=12)
    arguments = parser.parse_args()
    rows = [["model", "basis", "import s", "predicted ms", "kernels", "error", "profiled", "error", "plain", "error"]]
    with tempfile.TemporaryDirectory() as scratch:
        cases = list(minilm_forms(Path(scratch)))
        for text in arguments.models:
            path, _, dims = text.partition(":")
            pairs = (pair.split("=") for pair in dims.split(",") if pair)
            cases.append((Path(path), {name: int(size) for name, size in pairs}))
        rows += [measure(model, sizes, arguments.runs, Path(scratch)) for model, sizes in cases]
    print(text_table(rows))


if __name__ == "__main__":
    main()
