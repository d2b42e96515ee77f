"""Small ONNX models for tests, and a way to cut one and hold the bundle to every promise."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from partita.api.arguments import known_keywords
from partita.api.keywords import parse_keywords
from partita.modelgraph.input_options import InputOptions
from partita.modelgraph.model import ReadOptions
from tests.support.command import partita, partition, write_json
from tests.support.onnx_oracle import assert_same, run_bundle, run_whole

CPU = {"name": "cpu", "ops": "*"}


def model_from(text, opset=18, ir_version=10, domains=(), **weights):
    """A model from a graph in ONNX's text form. Keywords become initializers."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def read_options(targets=(), **keywords):
    """The `ReadOptions` for these keywords of `partita.partition`."""
    return ReadOptions(parse_keywords(InputOptions, known_keywords(keywords, InputOptions)), targets)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def saved(model, folder, name="model.onnx"):
    if isinstance(model, Path):
        return model
    # To write over a file makes ext4 flush it, which takes longer than a small test.
    (folder / name).unlink(missing_ok=True)
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def npu(*ops, **fields):
    """A devices list: an accelerator with these operators, then a CPU."""
    return [{"name": "npu", "ops": list(ops), **fields}, CPU]


@dataclass
class Cut:
    model: Path
    bundle: Path
    plan: dict

    @property
    def subgraphs(self):
        return self.plan["subgraphs"]

    @property
    def layout(self):
        return [(subgraph["device"], subgraph["ops"]) for subgraph in self.subgraphs]

    def on(self, device):
        return [subgraph for subgraph in self.subgraphs if subgraph["device"] == device]

    def ops_on(self, device):
        return [op for subgraph in self.on(device) for op in subgraph["ops"]]

    def piece(self, subgraph):
        return onnx.load(self.bundle / subgraph["file"], load_external_data=False)

    def tensors(self, role):
        return {tensor["name"]: tensor for tensor in self.plan["tensors"] if tensor["role"] == role}


def passes_full_check(path):
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def cut(folder, model, devices, feed, *flags, want=None):
    """Partitions the model. Given a feed, it checks that the bundle gives the whole model's outputs."""
    path, bundle = saved(model, folder), folder / "bundle"
    result = Cut(path, bundle, partition(path, devices, bundle, *flags))
    is_checked = passes_full_check(path) and not result.plan["unknown_ranks"]
    for subgraph in result.subgraphs:
        graph = result.piece(subgraph).graph
        assert [node.name for node in graph.node if node.op_type != "Constant"] == subgraph["nodes"]
        assert [value.name for value in graph.output] == list(dict.fromkeys(subgraph["output_names"]))
        weights = {tensor.name for tensor in graph.initializer}
        assert [value.name for value in graph.input if value.name not in weights] == subgraph["input_names"]
        if is_checked:
            onnx.checker.check_model(bundle / subgraph["file"], full_check=True)
    if feed is not None:
        assert_same(run_bundle(bundle, feed), run_whole(path, feed) if want is None else want)
    return result


def refusal(folder, model, *flags, devices=(CPU,), status=2):
    """The message with which `partition` refuses the model."""
    devices_file = write_json(folder / "devices.json", {"devices": list(devices)})
    outcome = partita("partition", saved(model, folder), "--devices", devices_file, "--out", folder / "bundle", *flags)
    assert outcome.status == status, outcome.err
    assert "Traceback" not in outcome.err
    assert not (folder / "bundle").exists()
    return outcome.err
