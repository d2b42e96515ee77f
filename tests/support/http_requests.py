"""Partition requests for tests of the server. Each `label` gives a plan of its own."""

import json

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

DEVICES = [{"name": "npu", "ops": ["Conv", "MatMul", "Identity"]}, {"name": "cpu", "ops": "*"}]
DEVICES_FILE = json.dumps({"devices": DEVICES})
ASYNC = {"Prefer": "respond-async"}


def chain(label, ops=("Conv", "nms", "Conv")):
    nodes = [
        {"name": f"{label}_{at}", "op": op, "inputs": [f"t{at}"], "outputs": [f"t{at + 1}"]}
        for at, op in enumerate(ops)
    ]
    return {"inputs": ["t0"], "outputs": [f"t{len(ops)}"], "nodes": nodes}


def graph_request(label, **fields):
    return {"graph": chain(label), "devices": DEVICES, **fields}


def onnx_text(signature, body, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> test {signature} {{ {body} }}')


def layers(label, width=8):
    """MatMul, Relu and MatMul: three subgraphs on DEVICES."""
    model = onnx_text(f"(float[n,{width}] x) => (float[n,{width}] y)", "a = MatMul(x, v) b = Relu(a) y = MatMul(b, w)")
    random = np.random.default_rng(0)
    for name in "vw":
        model.graph.initializer.append(numpy_helper.from_array(random.normal(size=(width, width)).astype("f"), name))
    model.graph.node[0].name = label
    return model


def post_model(http, model, headers=None, devices=DEVICES_FILE, **fields):
    content = model if isinstance(model, bytes) else model.SerializeToString()
    files = {"model": ("m.onnx", content)}
    return http.post("/v1/partitions", files=files, data={"devices": devices, **fields}, headers=headers)


def problem(reply, status, code):
    """The reply's problem details, which must have this status and code."""
    assert (reply.status_code, reply.json().get("code")) == (status, code), reply.text
    assert reply.headers["content-type"] == "application/problem+json"
    assert reply.json()["status"] == status
    return reply.json()
