import gzip
import json
import zlib

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks import real_models
from tests.support.http_requests import graph_request, layers, onnx_text, post_model

pytestmark = pytest.mark.slow

X = {"name": "x", "datatype": "FP32", "shape": [1, 8], "data": [0.5] * 8}
RAW = {"Inference-Header-Content-Length": "0"}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def inputs(feed, binary=True):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in feed.items()
    ]


def whole(model, feed):
    return onnxruntime.InferenceSession(model).run(None, feed)


@pytest.mark.downloads
def test_tritonclient_gets_minilms_embeddings(http, client):
    path, feed = real_models.download("minilm"), real_models.inputs_for("minilm")
    plan = post_model(http, path.read_bytes(), devices=json.dumps(real_models.devices_by_name())).json()
    assert len(plan["subgraphs"]) > 10
    embeddings = client.infer(plan["id"], inputs(feed)).as_numpy("last_hidden_state")
    np.testing.assert_allclose(embeddings, whole(path, feed)[0], atol=1e-4)


def test_health_and_metadata(http, client):
    plan_id = post_model(http, layers("infer")).json()["id"]
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [client.is_model_ready(*name) for name in ([plan_id], [plan_id, "1"], [plan_id, "2"], ["none"])] == [
        True,
        True,
        False,
        False,
    ]
    metadata = client.get_model_metadata(plan_id)
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 8]}]
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 8]}]
    graph_id = http.post("/v1/partitions", json=graph_request("unrunnable")).json()["id"]
    with pytest.raises(InferenceServerException, match="JSON graph"):
        client.infer(graph_id, [])


@pytest.mark.parametrize(
    ("binary", "coding", "rows"),
    [(True, None, 0), (True, None, 200_000), (True, "gzip", 3), (False, "deflate", 3), (False, None, 3)],
)
def test_tensors_in_every_form(http, client, binary, coding, rows):
    model = layers("infer")
    feed = {"x": np.random.default_rng(1).normal(size=(rows, 8)).astype("f")}
    result = client.infer(
        post_model(http, model).json()["id"],
        inputs(feed, binary),
        outputs=[triton.InferRequestedOutput("y", binary)],
        request_id="seven",
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert result.get_response()["id"] == "seven"
    assert ("data" in result.get_output("y")) != binary
    np.testing.assert_allclose(result.as_numpy("y"), whole(model.SerializeToString(), feed)[0], atol=1e-5)


@pytest.mark.parametrize("binary", [True, False])
def test_every_datatype_comes_back_as_it_went(http, client, binary):
    feed = {
        "bool": np.array([True, False]),
        "string": np.array(["größe\0", ""], object),
        "float16": np.array([0.1, 65504], np.float16),
        "float": np.array([np.nan, -np.inf], np.float32),
        "double": np.array([0.1, 1e300]),
        "bfloat16": np.array([0.1, 3e38], ml_dtypes.bfloat16),
    }
    for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)):
        feed[name] = np.array([np.iinfo(name).min, np.iinfo(name).max], name)
    if not binary:
        # The client can't send it as JSON.
        del feed["bfloat16"]
    sides = [", ".join(f"{name}[2] {side}_{name}" for name in feed) for side in ("in", "out")]
    model = onnx_text(f"({sides[0]}) => ({sides[1]})", " ".join(f"out_{name} = Identity(in_{name})" for name in feed))
    result = client.infer(
        post_model(http, model).json()["id"],
        inputs({f"in_{name}": array for name, array in feed.items()}, binary),
        outputs=[triton.InferRequestedOutput(f"out_{name}", binary) for name in feed],
    )
    strings = [text.decode() if binary else text for text in result.as_numpy("out_string")]
    assert strings == feed.pop("string").tolist()
    for name, array in feed.items():
        assert result.as_numpy(f"out_{name}").tobytes() == array.tobytes(), name


def test_nested_data_is_the_same_as_flat(http):
    url = f"/v2/models/{post_model(http, layers('infer')).json()['id']}/infer"
    flat, nested = (http.post(url, json={"inputs": [X | {"data": data}]}) for data in (X["data"], [X["data"]]))
    assert flat.json()["outputs"][0]["shape"] == [1, 8]
    assert flat.json() == nested.json()


def test_a_raw_request_is_the_one_input(http, client):
    def raw(model, body):
        plan_id = post_model(http, model).json()["id"]
        return http.post(f"/v2/models/{plan_id}/infer", content=body, headers=RAW)

    def output(reply):
        length = int(reply.headers["inference-header-content-length"])
        return client.parse_response_body(reply.content, header_length=length).as_numpy("y")

    model, x = layers("infer"), np.arange(24, dtype="f").reshape(3, 8)
    expected = whole(model.SerializeToString(), {"x": x})[0]
    np.testing.assert_allclose(output(raw(model, x.tobytes())), expected, rtol=1e-5)
    text = onnx_text("(string[1] x) => (string[1] y)", "y = Identity(x)")
    assert output(raw(text, b"a text")).tolist() == [b"a text"]
    two_open = onnx_text("(float[n,m] x) => (float[n,m] y)", "y = Relu(x)")
    assert "at most one open dimension" in raw(two_open, x.tobytes()).json()["error"]


def with_binary(size, data):
    header = json.dumps({"inputs": [X | {"data": None, "parameters": {"binary_data_size": size}}]}).encode()
    return {"content": header + data, "headers": {"Inference-Header-Content-Length": str(len(header))}}


def with_x(**changes):
    return {"json": {"inputs": [X | changes]}}


BAD_REQUESTS = {
    "no input": ({"json": {"inputs": []}}, "Missing input"),
    "an input twice": ({"json": {"inputs": [X, X]}}, "twice"),
    "an unknown output": ({"json": {"inputs": [X], "outputs": [{"name": "Y"}]}}, 'Did you mean "y"'),
    "classification": (
        {"json": {"inputs": [X], "outputs": [{"name": "y", "parameters": {"classification": 2}}]}},
        "no support",
    ),
    "too few values": (with_x(data=[1]), "has 1 values"),
    "a vast shape": (with_x(shape=[2**40, 2**40, 0], data=[]), "too large"),
    "a wrong shape": (with_x(shape=[8]), "[n, 8]"),
    "a wrong datatype": (with_x(datatype="FP64"), "float64"),
    "an unknown datatype": (with_x(datatype="fp32"), 'Did you mean "FP32"'),
    "text for numbers": (with_x(data=["1"] * 8), "not FP32"),
    "fractions for integers": (with_x(datatype="INT64"), "not INT64"),
    "out of range": (with_x(datatype="UINT8", data=[256] * 8), "outside the range"),
    "ragged rows": (with_x(data=[[1] * 5, [1] * 3]), "different lengths"),
    "short binary data": (with_binary(32, bytes(31)), "ends within"),
    "long binary data": (with_binary(32, bytes(33)), "1 bytes that no"),
    "a split value": (with_binary(31, bytes(31)), "no whole number"),
    "a raw request with a row and a half": ({"content": bytes(48), "headers": RAW}, "has 12 values"),
    "a bad header length": (
        {"content": b"{}", "headers": {"Inference-Header-Content-Length": "-1"}},
        "number of bytes",
    ),
    "deep JSON": ({"content": b"[" * 100_000}, "malformed"),
    "cut gzip": ({"content": gzip.compress(b"{}")[:-4], "headers": {"Content-Encoding": "gzip"}}, "cut short"),
    "false deflate": ({"content": b"{}", "headers": {"Content-Encoding": "deflate"}}, "not valid deflate"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_inference_names_its_cause(http, case):
    request, words = BAD_REQUESTS[case]
    reply = http.post(f"/v2/models/{post_model(http, layers('infer')).json()['id']}/infer", **request)
    assert (reply.status_code, list(reply.json())) == (400, ["error"])
    assert words in reply.json()["error"]


@pytest.mark.parametrize(
    ("datatype", "onnx_type", "fitting", "too_large"),
    [
        ("BF16", "bfloat16", [2**100, -float("inf")], ["1e39", "-3.4e38", "1e999", f"{10**39}"]),
        ("FP16", "float16", [65504, float("inf")], ["65520", "-1e999"]),
        ("FP32", "float", [2**100, float("inf")], ["1e39", "1e999", f"{10**400}"]),
        ("FP64", "double", [1e308, -float("inf")], ["1e309", "-1e999", f"{10**400}"]),
        ("INT8", "int8", [-128, 127], ["128", "-129", f"{2**64}"]),
        ("INT64", "int64", [-(2**63), 2**63 - 1], [f"{2**63}", f"{-(2**63) - 1}"]),
        ("UINT64", "uint64", [0, 2**64 - 1], ["-1", f"{2**64}"]),
    ],
)
def test_a_number_must_fit_its_type(http, datatype, onnx_type, fitting, too_large):
    model = onnx_text(f"({onnx_type}[2] x) => ({onnx_type}[2] y)", "y = Identity(x)")
    url = f"/v2/models/{post_model(http, model).json()['id']}/infer"

    def infer(second):
        tensor = {"name": "x", "datatype": datatype, "shape": [2], "data": [fitting[1], "second"]}
        return http.post(url, content=json.dumps({"inputs": [tensor]}).replace('"second"', second))

    assert infer(json.dumps(fitting[0])).json()["outputs"][0]["data"] == fitting[::-1]
    for reply in map(infer, too_large):
        assert (reply.status_code, f"outside the range of {datatype}" in reply.text) == (400, True)


def test_decompression_stops_at_the_limit(http):
    url = f"/v2/models/{post_model(http, layers('infer')).json()['id']}/infer"
    reply = http.post(url, content=zlib.compress(bytes(2**20), wbits=31) * 10_000, headers={"Content-Encoding": "gzip"})
    assert (reply.status_code, "--max-tensors" in reply.json()["error"]) == (413, True)


def test_a_failing_piece_is_named_and_the_next_request_works(http):
    model = onnx_text("(float[n] x) => (float[2] y)", "two = Constant<value_ints = [2]>() y = Reshape(x, two)")
    url = f"/v2/models/{post_model(http, model).json()['id']}/infer"
    failed, fine = (http.post(url, json={"inputs": [X | {"shape": [n], "data": [1] * n}]}) for n in (3, 2))
    assert (failed.status_code, "Reshape" in failed.json()["error"]) == (422, True)
    assert fine.json()["outputs"][0]["data"] == [1, 1]


def test_more_plans_than_stay_loaded_each_give_their_own_result(http):
    ids = [
        post_model(http, onnx_text("() => (int64 y)", f"n = Constant<value_int = {n}>() y = Neg(n)")).json()["id"]
        for n in range(6)
    ]
    for _ in range(2):
        replies = [http.post(f"/v2/models/{plan_id}/infer", json={"inputs": []}).json() for plan_id in ids]
        assert [reply["outputs"][0]["data"] for reply in replies] == [[-n] for n in range(6)]
    http.delete(f"/v1/partitions/{ids[-1]}")
    assert http.post(f"/v2/models/{ids[-1]}/infer", json={"inputs": []}).status_code == 404


def test_a_plan_cannot_ask_for_endless_threads(http):
    spread = json.dumps(
        [{"name": f"cpu{n}", "ops": [op], "runtime": {"threads": 1000}} for n, op in enumerate(["Neg", "Abs"])]
    )
    model = onnx_text("(float[1,8] x) => (float[1,8] y)", "a = Neg(x) b = Abs(a) c = Neg(b) d = Abs(c) y = Neg(d)")
    reply = http.post(f"/v2/models/{post_model(http, model, devices=spread).json()['id']}/infer", json={"inputs": [X]})
    assert (reply.status_code, "Lower runtime.threads" in reply.json()["error"]) == (400, True)
