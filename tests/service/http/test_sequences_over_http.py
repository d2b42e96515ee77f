import time

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.causal_decoders import WORDS, causal_decoder, decoder_steps
from tests.support.decoders import BIAS, recurrent, recurrent_steps
from tests.support.http_requests import post_model
from tests.support.server import Server, eventually

pytestmark = pytest.mark.slow


def inputs_of(feed):
    return [
        triton.InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for key, array in feed.items()
    ]


class Model:
    def __init__(self, server):
        self.client = triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=200)
        reply = post_model(server.http, recurrent().SerializeToString(), state=["h_out=h", "bias"])
        self.name = reply.raise_for_status().json()["id"]

    def step(self, name, step, start=False, end=False, **changed):
        feed = {**step[0], **({"bias": BIAS} if start else {}), **changed}
        result = self.client.infer(self.name, inputs_of(feed), sequence_id=name, sequence_start=start, sequence_end=end)
        assert [each["name"] for each in result.get_response()["outputs"]] == ["y"]
        np.testing.assert_allclose(result.as_numpy("y"), step[1], atol=1e-5)


def fails(words):
    return pytest.raises(InferenceServerException, match=words)


def test_sequences_keep_their_own_state_within_the_limits_until_their_worker_dies(tmp_path):
    with Server(tmp_path, "--max-sequences", "2", "--max-state-memory", "1000") as server:
        model, first, second = Model(server), recurrent_steps(5), recurrent_steps(5, seed=1)
        metadata = model.client.get_model_metadata(model.name)
        assert [each["name"] for each in metadata["inputs"] + metadata["outputs"]] == ["x", "pick", "bias", "y"]
        with fails("not started"):
            model.step(1, first[0])
        with fails("--max-state-memory"):
            model.step(1, recurrent_steps(1, batch=100)[0], start=True)
        for number in range(3):
            model.step(1, first[number], start=not number)
            model.step("1", second[number], start=not number)
        with fails("--max-sequences"):
            model.step(3, first[0], start=True)
        with fails("failed"):
            model.step(1, first[3], start=True, end=True, pick=np.array(9))
        model.step(1, first[3], end=True)
        with fails("has ended"):
            model.step(1, first[4])
        model.step(3, first[0], start=True)
        workers = server.workers()
        for worker in workers:
            worker.kill()
        eventually(lambda: all(not each.is_running() or each.status() == "zombie" for each in workers))
        with fails("state is lost|was killed"):
            model.step("1", second[3])
        with fails("state is lost"):
            model.step("1", second[3])
        model.step("1", second[0], start=True)


def test_a_fixed_cache_is_served_as_the_original(tmp_path):
    decoder = causal_decoder(mask=False, positions="range")
    with Server(tmp_path) as server:
        client = triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=200)
        name = post_model(server.http, decoder, cache="12", prompt_chunk="4").raise_for_status().json()["id"]
        metadata = client.get_model_metadata(name)
        shapes = {each["name"]: each["shape"] for each in metadata["inputs"] + metadata["outputs"]}
        assert shapes == {"input_ids": [1, -1], "logits": [1, -1, WORDS]}
        for number, (feed, outputs) in enumerate(decoder_steps(decoder, [6, 1, 5])):
            result = client.infer(name, inputs_of(feed), sequence_id=1, sequence_start=not number)
            np.testing.assert_allclose(result.as_numpy("logits"), outputs["logits"], atol=1e-4)
        with fails("larger --cache"):
            client.infer(name, inputs_of(feed), sequence_id=1)


def test_an_idle_sequence_is_dropped(tmp_path):
    with Server(tmp_path, "--sequence-timeout", "0.05") as server:
        model, steps = Model(server), recurrent_steps(2)
        model.step(1, steps[0], start=True)
        time.sleep(0.1)
        with fails("idle for over 0.05 s"):
            model.step(1, steps[1])
