"""Mixed planning, inference and downloads, while workers are killed at random. It exits with 1 if a check fails.

python -m benchmarks.service_soak [--minutes 10] [--kill-every 5] [--pause 0.2]

Every result is compared with onnxruntime's on the whole model, and every download with the plan's checksums.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np
import psutil
from onnx import numpy_helper

from benchmarks import real_models
from benchmarks.service_resilience import is_whole
from partita.runtime.sessions import ort
from partita.service.inference.messages import DATATYPE_BY_DTYPE
from tests.support.decoders import BIAS, recurrent, recurrent_steps
from tests.support.http_requests import ASYNC, layers, post_model
from tests.support.server import Server

_CLIENTS = 4
_TRIES = 20
_WIDTH = 128
# How far the last third may lie above the others. Kills and loaded plans make the use swing, so its highs are compared.
_DRIFT = {"MiB": 1.1, "threads": 1.2, "descriptors": 1.2}


@dataclass(frozen=True)
class Stored:
    plan: bytes
    model: bytes

    @property
    def id(self) -> str:
        return json.loads(self.plan)["id"]


def _session(model: bytes) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model, options)


def _body(feed: dict[str, np.ndarray], **parameters: object) -> dict:
    inputs = [
        {
            "name": name,
            "datatype": DATATYPE_BY_DTYPE[each.dtype.name],
            "shape": each.shape,
            "data": each.ravel().tolist(),
        }
        for name, each in feed.items()
    ]
    return {"inputs": inputs, "parameters": parameters}


class Client:
    """It alone deletes the plans that it made, so each of the others must be there."""

    def __init__(self, server: Server, number: int, shared: dict[str, Stored], minilm: Any) -> None:
        self.server, self.http, self.number, self.shared, self.minilm = server, server.http, number, shared, minilm
        self.dice, self.numbers = random.Random(number), np.random.default_rng(number)
        self.own: list[Stored] = []
        self.counts: Counter[str] = Counter()

    def work(self, until: float, pause_s: float) -> None:
        actions = {self.plan: 3, self.infer: 8, self.infer_minilm: 1, self.sequence: 2, self.download: 3}
        actions |= {self.leave: 1, self.delete: 1}
        while time.monotonic() < until:
            self.dice.choices(list(actions), list(actions.values()))[0]()
            time.sleep(self.dice.uniform(0, 2 * pause_s))

    def plan(self) -> None:
        model = layers(f"{self.number}-{self.counts['plans']}", _WIDTH)
        # Each has results of its own, so that a reply from another plan shows.
        weights = self.numbers.normal(size=(_WIDTH, _WIDTH)).astype("f")
        model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weights, "v"))
        objective, headers = self.dice.choice(["latency", "throughput"]), self.dice.choice([{}, ASYNC])
        reply = self._retried(lambda: post_model(self.http, model, headers, objective=objective))
        if reply.status_code == 202:
            job = self.server.ended(reply.json()["id"])
            self.counts["jobs"] += 1
            reply = self._retried(lambda: self.http.get(f"/v1/jobs/{job['id']}/result"))
        self.own.append(Stored(reply.raise_for_status().content, model.SerializeToString()))
        self.counts["plans"] += 1

    def infer(self) -> None:
        stored = self.dice.choice([self.shared["pipeline"], self._any()])
        feed = self._rows()
        self._compare(self._infer(stored, feed), _session(stored.model).run(None, feed)[0])

    def infer_minilm(self) -> None:
        feed = real_models.inputs_for("minilm", tokens=self.dice.randint(4, 32))
        self._compare(self._infer(self.shared["minilm"], feed), self.minilm.run(None, feed)[0])

    def sequence(self) -> None:
        steps = recurrent_steps(6, seed=self.dice.randrange(10**6))
        for at, (feed, y, _) in enumerate(steps):
            place = {"sequence_id": self.number + 1, "sequence_start": at == 0, "sequence_end": at == len(steps) - 1}
            reply = self._infer(self.shared["state"], feed | ({} if at else {"bias": BIAS}), **place)
            if reply.status_code == 400 and "state is lost" in reply.text:
                self.counts["sequences lost with their worker, and told so"] += 1
                return
            self._compare(reply, y)

    def download(self) -> None:
        stored = self.shared["minilm"] if self.dice.random() < 0.02 else self._any()
        self.counts["downloads"] += 1
        self.counts["FAILED: damaged downloads"] += not is_whole(self.http, stored.plan)

    def leave(self) -> None:
        with self.server.send(f"/v2/models/{self.shared['pipeline'].id}/infer", _body(self._rows())):
            time.sleep(self.dice.uniform(0, 0.005))
        with self.http.stream("GET", f"/v1/partitions/{self.shared['minilm'].id}/bundle") as reply:
            next(reply.raise_for_status().iter_bytes())
        self.counts["inferences and downloads left half way"] += 2

    def delete(self) -> None:
        if self.own:
            stored = self.own.pop(self.dice.randrange(len(self.own)))
            self.counts["deletions"] += 1
            self.counts["FAILED: lost plans"] += self.http.delete(f"/v1/partitions/{stored.id}").status_code != 204

    def _any(self) -> Stored:
        return self.dice.choice(self.own or [self.shared["pipeline"]])

    def _rows(self) -> dict[str, np.ndarray]:
        return {"x": self.numbers.normal(size=(self.dice.randint(1, 64), _WIDTH)).astype("f")}

    def _infer(self, stored: Stored, feed: dict[str, np.ndarray], **parameters: object) -> httpx.Response:
        return self._retried(lambda: self.http.post(f"/v2/models/{stored.id}/infer", json=_body(feed, **parameters)))

    def _compare(self, reply: httpx.Response, expected: np.ndarray) -> None:
        assert reply.status_code == 200, reply.text
        output = reply.json()["outputs"][0]
        is_right = tuple(output["shape"]) == expected.shape and np.allclose(
            output["data"], expected.ravel(), 1e-3, 1e-3
        )
        self.counts["inferences"] += 1
        self.counts["FAILED: wrong results"] += not is_right

    def _retried(self, request: Any) -> httpx.Response:
        for _ in range(_TRIES):
            if (reply := request()).status_code != 503:
                break
            self.counts["503, and tried again"] += 1
        return reply


def _use(processes: list[psutil.Process]) -> Counter[str]:
    use: Counter[str] = Counter()
    for each in processes:
        with suppress(psutil.Error):
            memory = each.memory_info()
            use.update(MiB=(memory.rss - memory.shared) >> 20, threads=each.num_threads(), descriptors=each.num_fds())
    return use


def _kill_at_random(server: Server, every_s: float, ended: threading.Event) -> int:
    dice, kills = random.Random(0), 0
    while not ended.wait(dice.expovariate(1 / every_s)):
        with suppress(psutil.NoSuchProcess, IndexError):
            dice.choice(server.workers()).kill()
            kills += 1
    return kills


def _is_steady(whose: str, samples: list[Counter[str]]) -> bool:
    third, steady = len(samples) // 3, True
    for name, drift in _DRIFT.items():
        thirds = [np.percentile([each[name] for each in samples[at * third :][:third]], 90) for at in range(3)]
        holds = thirds[2] <= drift * max(thirds[:2])
        steady &= holds
        highs, peak = ", ".join(f"{each:.0f}" for each in thirds), max(each[name] for each in samples)
        print(f"{'' if holds else 'FAILED: '}{whose} {name}, 90th percentile of each third: {highs}; peak: {peak}")
    return steady


def soak(server: Server, seconds: float, kill_every_s: float, pause_s: float) -> bool:
    def stored(model: bytes, **fields: Any) -> Stored:
        return Stored(post_model(server.http, model, **fields).raise_for_status().content, model)

    shared = {
        "minilm": stored(
            real_models.download("minilm").read_bytes(), devices=json.dumps(real_models.devices_by_name())
        ),
        "pipeline": stored(layers("pipeline", _WIDTH).SerializeToString(), objective="throughput"),
        "state": stored(recurrent().SerializeToString(), state=["h_out=h", "bias"]),
    }
    minilm = _session(shared["minilm"].model)
    clients = [Client(server, number, shared, minilm) for number in range(_CLIENTS)]
    until, ended, samples = time.monotonic() + seconds, threading.Event(), []
    with ThreadPoolExecutor(_CLIENTS + 1) as threads:
        killing = threads.submit(_kill_at_random, server, kill_every_s, ended)
        working = [threads.submit(client.work, until, pause_s) for client in clients]
        try:
            while not any(each.done() for each in working):
                samples.append((_use([psutil.Process(server.process.pid)]), _use(server.workers())))
                time.sleep(0.5)
        finally:
            ended.set()
    for each in working:
        each.result()
    counts = Counter({"workers killed": killing.result()})
    for client in clients:
        counts.update(client.counts)
    server.stop()
    counts["FAILED: scratch folders left"] = len(list((server.data_dir / "scratch").iterdir()))
    counts["FAILED: tracebacks in the log"] = server.log_file.read_text().count("Traceback")
    server.start()
    kept = [*shared.values(), *(each for client in clients for each in client.own)]
    counts["plans checked after a restart"] = len(kept)
    counts["FAILED: lost plans"] += sum(not is_whole(server.http, each.plan) for each in kept)
    for name, count in sorted(counts.items()):
        print(f"{name if count else name.removeprefix('FAILED: ')}: {count:,}")
    steady = [_is_steady(whose, [each[at] for each in samples]) for at, whose in enumerate(("server", "workers"))]
    return all(steady) and not any(name.startswith("FAILED") for name in +counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--kill-every", type=float, default=5, help="the mean seconds between kills")
    parser.add_argument("--pause", type=float, default=0.2, help="the mean seconds between a client's actions")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(folder, "--workers", "2") as server:
        sys.exit(not soak(server, 60 * arguments.minutes, arguments.kill_every, arguments.pause))


if __name__ == "__main__":
    main()
