"""`variant`, `assume` and `up_to` on a real server."""

import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import partita
from tests.service.http.test_inference import inputs
from tests.support.http_requests import post_model
from tests.support.onnx_models import floats, saved
from tests.support.onnx_oracle import assert_same, run_whole
from tests.support.variants import (
    LENGTHS,
    STEPS,
    VARIANTS,
    encoder,
    generated,
    generated_whole,
    static_decoder,
    static_npu,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def test_the_server_plans_variants_and_picks_one_for_each_request(server, http, client, tmp_path):
    model = saved(encoder(), tmp_path)
    plan = partita.partition(model, static_npu(), variant=VARIANTS, server=server.url, out=tmp_path / "b")
    assert plan == partita.partition(model, static_npu(), variant=VARIANTS, out=tmp_path / "local")
    assert partita.verify(tmp_path / "b", model).ok
    assert client.get_model_metadata(plan.id)["inputs"][0]["shape"] == [-1, 128]
    for length in LENGTHS:
        feed = {"x": floats(length, 128)}
        assert_same(client.infer(plan.id, inputs(feed)).as_numpy("h4"), run_whole(model, feed)["h4"])
    with pytest.raises(InferenceServerException, match="No variant takes"):
        client.infer(plan.id, inputs({"x": floats(3, 128)}))
    route = f"/v1/partitions/{plan.id}"
    assert list(http.get(f"{route}/explanation").json()["variants"]) == list(VARIANTS)
    assert "is about <bdi>t8" in http.get(f"{route}/report", params={"variant": "t8"}).text
    assert http.get(f"{route}/advice", params={"variant": "t9"}).status_code == 400


def test_a_sequence_goes_from_one_variant_to_another(server, client, tmp_path):
    model = saved(static_decoder(), tmp_path)
    plan = partita.partition(model, static_npu(), variant=STEPS, state="auto", server=server.url)

    def step(feed):
        reply = client.infer(plan.id, inputs(feed), sequence_id=7, sequence_start=not feed["positions"][0])
        return {"logits": reply.as_numpy("logits")}

    assert_same(generated(step), generated_whole(model))


def test_an_input_over_its_limit_is_refused(http, client):
    plan = post_model(http, encoder(), up_to="length=4", assume="length=2").json()
    assert (plan["up_to"], plan["assumptions"]["dimensions"]) == ({"length": 4}, {"length": 2})
    with pytest.raises(InferenceServerException, match="up to 4"):
        client.infer(plan["id"], inputs({"x": floats(5, 128)}))


def test_an_input_that_would_break_a_memory_limit_is_refused(http, client):
    devices = '{"devices": [{"name": "cpu", "ops": "*", "max_memory_bytes": "1MiB"}]}'
    plan = post_model(http, encoder(), devices=devices).json()
    with pytest.raises(InferenceServerException, match=r'\[400\] .* bytes on "cpu", whose max_memory_bytes'):
        client.infer(plan["id"], inputs({"x": floats(1024, 128)}))
    assert client.infer(plan["id"], inputs({"x": floats(256, 128)})).as_numpy("h4").shape == (256, 128)
