"""Runs whole models and bundles on onnxruntime alone, to judge what Partita wrote."""

import json

import numpy as np
import onnx
import onnxruntime as ort


def session(model, reuses_memory=True):
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = reuses_memory
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def run_whole(model, feed, reuses_memory=True):
    return _results(session(model, reuses_memory), feed)


def _results(whole, feed):
    names = [output.name for output in whole.get_outputs()]
    return dict(zip(names, whole.run(names, feed), strict=True))


def run_bundle(bundle, feed, sessions=None):
    """Follows the plan's indexes, as a user's own runtime would. `sessions` keeps the pieces loaded between calls."""
    sessions = {} if sessions is None else sessions
    plan = json.loads((bundle / "plan.json").read_text())
    passed, results = {}, {}
    for subgraph in plan["subgraphs"]:
        inputs = zip(subgraph["input_names"], subgraph["input_indexes"], strict=True)
        values = {name: feed[plan["inputs"][-index - 1]] if index < 0 else passed[index] for name, index in inputs}
        if subgraph["file"] not in sessions:
            sessions[subgraph["file"]] = session(bundle / subgraph["file"])
        made = _results(sessions[subgraph["file"]], values)
        for name, index in zip(subgraph["output_names"], subgraph["output_indexes"], strict=True):
            if index < 0:
                results[plan["outputs"][-index - 1]] = made[name]
            else:
                passed[index] = made[name]
    return results


def assert_same(got, want):
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_same(got[key], want[key])
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif not isinstance(want, np.ndarray):
        assert got == want
    elif want.dtype == np.float16:
        np.testing.assert_allclose(got, want, 1e-2, 1e-3, strict=True)  # A cut rounds.
    elif want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def with_every_tensor_as_output(model):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:], copy.graph.value_info[:]
    for node in copy.graph.node:
        copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    return copy


def contradictions(graph, values, dimensions=None):
    """The tensors whose real type or shape is not the one that the planning graph claims for every input."""
    sizes = dict(dimensions or {})
    wrong = {}
    for name, value in values.items():
        tensor = graph.tensors.get(name)
        if tensor is None or not isinstance(value, np.ndarray):
            continue
        dtype = "string" if value.dtype.kind in "OU" else value.dtype.name
        # onnxruntime hands float8 over as bytes.
        fits = tensor.dtype in (None, dtype) or (dtype == "uint8" and "float8" in tensor.dtype)
        if tensor.shape is not None:
            fits &= len(tensor.shape) == value.ndim and all(
                size is None or real == (size if isinstance(size, int) else sizes.setdefault(size, real))
                for size, real in zip(tensor.shape, value.shape, strict=True)
            )
        if not fits:
            wrong[name] = (tensor.dtype, tensor.shape, dtype, value.shape)
    return wrong
