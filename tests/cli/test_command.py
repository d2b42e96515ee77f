import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from partita.api.examples import example_bytes
from tests.support.command import partita, partita_process, partition, write_json
from tests.support.json_graphs import CPU, attempt, chain, npu, planned, refused
from tests.support.onnx_models import model_from, saved

EXAMPLES = Path(__file__).parents[2] / "examples"
GRAPH, DEVICES = EXAMPLES / "two-branches.graph.json", EXAMPLES / "two-branches.devices.json"


def test_the_example_is_partitioned_run_and_verified(tmp_path):
    outcome = partita("example", tmp_path)
    assert outcome.status == 0, outcome.err
    assert "the pieces match the whole model" in outcome.out
    plan = json.loads((tmp_path / "bundle" / "plan.json").read_text())
    assert [subgraph["device"] for subgraph in plan["subgraphs"]] == ["npu:0", "npu:1", "cpu"]


@pytest.mark.parametrize("strategy", ["branch-parallel", "cost-based"])
def test_a_tight_bound_equals_the_plans_time(tmp_path, strategy):
    predicted = partition(GRAPH, DEVICES, tmp_path / "out", "--partitioner", strategy)["predicted"]
    assert predicted["lower_bound_ms"] == predicted["latency_ms"] == 4.0


def test_the_example_keeps_a_file_that_the_user_edited(tmp_path):
    (tmp_path / "two-branches.devices.yaml").write_text("mine")
    assert partita("example", tmp_path, "--files-only").status == 0
    assert (tmp_path / "two-branches.devices.yaml").read_text() == "mine"


def test_the_examples_folder_has_what_the_server_serves():
    files = list(EXAMPLES.glob("two-branches.*"))
    assert len(files) == 3
    assert all(path.read_bytes() == example_bytes(path.name) for path in files)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [["--help"], ["partition", GRAPH, "--devices", DEVICES], ["partition", GRAPH, "--devices", "nnapi"]]
)
def test_help_and_json_graphs_import_neither_onnx_nor_onnxruntime(tmp_path, words):
    outcome = partita_process(*words, "--out", tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert outcome.status == 0
    assert "argparse" in imported
    assert not imported & {"onnx", "onnxruntime", "fastapi", "partita.service"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "action", "expected"),
    [
        ({}, "partita.Executor", "1"),
        ({}, "import partita.cli.main, onnxruntime", "1"),
        ({"ORT_DISABLE_TELEMETRY": "0"}, "partita.Executor", "0"),
    ],
)
def test_telemetry_is_off_before_onnxruntime_loads_unless_the_user_chose(given, action, expected):
    # The hook ends the process as the import starts, so nothing is ever sent.
    script = (
        "import os, sys, partita\n"
        "def stop(event, details):\n"
        "    if event == 'import' and details[0] == 'onnxruntime':\n"
        "        print(os.environ.get('ORT_DISABLE_TELEMETRY'), flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(stop)\n"
    ) + action
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | given
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == expected


def test_the_table_goes_to_standard_output_and_warnings_to_standard_error(tmp_path):
    outcome = attempt(tmp_path, chain("b", "b", weight_bytes=2048), [npu("a"), CPU])
    assert outcome.out.splitlines()[3].split()[:5] == ["cpu", "2", "1", "4.0", "KiB"]
    assert outcome.err.startswith("warning: npu got no nodes")


def test_a_device_that_needs_static_shapes_is_told_the_flags_that_work(tmp_path):
    model = saved(model_from("g (float[batch, 3] x) => (float[batch, 3] y) { y = Relu(x) }"), tmp_path)
    devices = [npu("Relu", static_shapes_only=True), CPU]
    assert "Add --shape x=1x3," in partition(model, devices, tmp_path / "out")["warnings"][0]
    assert partition(model, devices, tmp_path / "out", "--shape", "x=1x3")["subgraphs"][0]["device"] == "npu"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--objectve", "latency"], 'Did you mean "--objective"?'),
        (["--objective", "speed"], "'latency' or 'throughput'"),
        (["--effort", "0"], "effort"),
        (["--shape", "x=1x-3"], "Write it like x=1x3x224x224"),
        (["--shape", "x=1", "--shape", "x=2"], "Two different"),
        (["--shape", "x=1"], "for ONNX models"),
        (["--partition-config", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_flags(tmp_path, flags, cause):
    assert cause in refused(tmp_path, chain("a"), [CPU], *flags)


def test_a_misspelt_command():
    outcome = partita("partiton")
    assert outcome.status == 2
    assert 'Did you mean "partition"?' in outcome.err


def test_a_failed_run_leaves_the_earlier_bundle_whole(tmp_path):
    plan = planned(tmp_path, chain("a"), [CPU])
    assert attempt(tmp_path, chain("b"), [npu("a")]).status == 3
    assert json.loads((tmp_path / "bundle" / "plan.json").read_text()) == plan


def test_the_id_covers_the_model_the_devices_and_the_options(tmp_path):
    requests = [
        (chain("a"), [CPU]),
        (chain("a", weight_bytes=1), [CPU]),
        (chain("a"), [{**CPU, "launch_ms": 1}]),
        (chain("a"), [CPU], "--objective", "throughput"),
        (chain("a"), [CPU], "--partitioner", "branch-parallel"),
    ]
    assert len({planned(tmp_path, *request)["id"] for request in requests}) == len(requests)


@pytest.mark.slow
def test_another_process_writes_the_same_bytes(tmp_path):
    for seed in "12":
        flags = ("--devices", DEVICES, "--out", tmp_path / f"{seed}.zip", "--pin", "relu=cpu")
        assert partita_process("partition", GRAPH, *flags, env=os.environ | {"PYTHONHASHSEED": seed}).status == 0
    assert (tmp_path / "1.zip").read_bytes() == (tmp_path / "2.zip").read_bytes()


@pytest.mark.slow
def test_a_closed_pipe_does_not_hide_a_failed_gate(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    words = ["partition", GRAPH, "--devices", DEVICES, "--out", tmp_path, "--require-device", "npu"]
    done = subprocess.run([sys.executable, "-m", "partita", *words], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_json_output_is_utf_8_in_any_locale(tmp_path):
    devices = write_json(tmp_path / "devices.json", [{"name": "处理器é", "ops": "*"}])
    words = ["partition", GRAPH, "--devices", devices, "--out", tmp_path / "out", "--json"]
    outcome = partita_process(*words, encoding="utf-8", env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert outcome.out.encode() == (tmp_path / "out" / "plan.json").read_bytes()
