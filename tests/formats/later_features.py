"""Makes samples with state, variants, compiled pieces, saved answers and sweep jobs.

    python -m tests.formats.later_features NAME

Run it with the release whose formats are to be kept, and with the `qnn` extra installed.
"""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import partita
from tests.formats.every_field import SAMPLES, suspend_the_planner
from tests.support.asked_devices import asking
from tests.support.command import write_json
from tests.support.decoders import decoder
from tests.support.json_graphs import CPU, chain
from tests.support.onnx_models import npu, saved
from tests.support.providers import QNN, with_a_determinant
from tests.support.server import Server
from tests.support.variants import STEPS, static_decoder, static_npu

MODELS = {"growing-state": decoder(), "variants": static_decoder(width=32), "compiled": with_a_determinant()}
SWEEP = {
    "graph": chain(*"aaaa", cost_ms={"npu": 1, "cpu": 9}),
    "devices": [{"name": "npu", "ops": ["a"]}, CPU],
    "vary": ["npu.count=1,2,4"],
    "max_period_ms": 2,
}
VARIANT_FORM = {
    "devices": json.dumps(static_npu(except_ops=["Sin"])),
    "variant": ["prompt:length=4", "token:length=1"],
    "state": "auto",
}


def store_bundles(sample, paths):
    attention = npu("MatMul", "Concat", "Transpose", "Softmax", gflops=500, link={"gb_per_s": 8})
    sizes = {"assume": {"length": 1}, "up_to": {"length": 8, "past_key_values": 32}}
    partita.partition(paths["growing-state"], attention, state="auto", out=sample / "growing-state.zip", **sizes)
    devices = static_npu(except_ops=["Sin"])
    partita.partition(paths["variants"], devices, state="auto", variant=STEPS, out=sample / "variants.zip")
    partita.probe(paths["compiled"], asking(**QNN), out=sample / "probed.yaml")
    partita.partition(paths["compiled"], sample / "probed.yaml", out=sample / "answers.zip")
    partita.compile(sample / "answers.zip", sample / "compiled.zip")
    explained = {
        path.stem: partita.explain(path, advice=False).model_dump(mode="json") for path in sample.glob("*.zip")
    }
    write_json(sample / "explained.json", explained)


def store_jobs(sample, paths, scratch):
    """The data folder of a killed server: a sweep and a plan with variants, each once finished and once waiting."""
    later, model = {"Prefer": "respond-async"}, {"model": paths["variants"].read_bytes()}

    def submit(server, number):
        sweep = server.http.post("/v1/sweeps", json={**SWEEP, "max_period_ms": number}, headers=later)
        form = {**VARIANT_FORM, "variant": ["prompt:length=4", f"token:length={number}"]}
        plan = server.http.post("/v1/partitions", data=form, files=model, headers=later)
        return {"sweep": sweep.raise_for_status().json()["id"], "plan": plan.raise_for_status().json()["id"]}

    with Server(scratch) as server:
        finished = {name: server.ended(job) for name, job in submit(server, 1).items()}
        suspend_the_planner(server)
        waiting = submit(server, 2)
        server.stop(signal.SIGKILL)
    shutil.make_archive(sample / "data", "zip", server.data_dir)
    write_json(sample / "jobs.json", {"finished": finished, "waiting": waiting})


if __name__ == "__main__":
    folder = SAMPLES / sys.argv[1] / "later-features"
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        files = {name: saved(model, Path(temporary), f"{name}.onnx") for name, model in MODELS.items()}
        store_bundles(folder, files)
        store_jobs(folder, files, Path(temporary))
