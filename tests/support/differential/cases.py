"""One case: a random model, cut under random devices and flags, against onnxruntime on the whole model."""

import contextlib
import copy
import ctypes
import json
import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import shape_inference

from partita import Executor
from partita.accuracy.emulation.narrowing import narrowed_model
from partita.accuracy.hazards.bounds import Bounds
from partita.accuracy.hazards.dataflow import Dataflow
from partita.api.keywords import parse_keywords
from partita.api.options import Options
from partita.api.request import PartitionRequest, partition_into
from partita.basics.errors import InputError
from partita.devices.devices_file import devices_from
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from tests.support.differential.random_models import (
    OPSETS,
    RefusedError,
    arrays_in,
    draw_model,
    draw_typed_model,
    nested,
    run,
)
from tests.support.differential.recipes import Dice
from tests.support.differential.rounding import TAKE_SETTINGS, is_among, is_close, noisy_results
from tests.support.onnx_models import CPU, saved
from tests.support.onnx_oracle import run_bundle, run_whole, session, with_every_tensor_as_output

SAME, ROUNDED = "same", "same but for rounding"
UNWRITTEN = "not judged in full, since the whole model leaves a result unwritten"
NOT_VALID = "not valid"
UNMEASURED = "refused, since made-up inputs don't show its accuracy"
_NARROW_TYPES = (["float16", "int32"], ["float16", "int32"], ["float16"], ["bfloat16", "int32"], ["int32"])
_M_PERTURB = -6
# What most rewrites lead to.
_BASIC = "Add Cast Clip Concat Conv Div Exp Gemm MatMul Max Min Mul Neg ReduceMean Relu Reshape Sigmoid Slice Sub Tanh"


@dataclass
class Case:
    model: object
    devices: list
    options: dict
    runs: list
    """Each feed that the whole model runs, with its results."""
    dtypes: dict
    """The type of each tensor."""

    @property
    def ops(self):
        return sorted({f"{node.domain}:{node.op_type}".lstrip(":") for node in nested(self.model.graph.node)})


def draw_case(seed, op=None):
    """None if onnxruntime doesn't run the whole model, though it ran each node."""
    dice = Dice(seed)
    model, feeds, dtypes = draw_typed_model(dice, op)
    options, fixed = _options(dice, model, feeds[0])
    runs = []
    for feed in feeds:
        try:
            if feed is feeds[0] or (runs and _keeps(feed, feeds[0], fixed) and len(runs) < 3):
                runs.append((feed, run(model, feed)))
        except RefusedError:
            continue
    case = Case(model, [], options, runs, dtypes)
    case.devices = [*(_device(dice, n, case) for n in range(dice.choice((1, 1, 2)))), CPU]
    if runs and dice.chance(0.2):
        _make_narrow(dice, case)
    if dice.chance(0.35):
        _add_conditions(dice, case)
    return case if runs and model.graph.output else None


def _options(dice, model, feed):
    """The options, and the axes that they fix."""
    places = {}
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            places.setdefault(dim.dim_param, []).append((value.name, axis))
    sizes = {label: {feed[name].shape[axis] for name, axis in found} for label, found in places.items() if label}
    options, fixed, mode = {}, [], dice.choice(("none", "dim", "dim", "shape", "shape"))
    dims = [label for label, found in sizes.items() if len(found) == 1 and dice.chance(0.6)]
    if mode == "dim" and dims:
        options["dim"] = [f"{label}={min(sizes[label])}" for label in dims]
        fixed = [place for label in dims for place in places[label]]
    elif mode != "none":
        options["shape"] = [f"{name}={'x'.join(map(str, value.shape))}" for name, value in feed.items()]
        fixed = [place for found in places.values() for place in found]
    options["rewrite"] = dice.chance(0.3)
    options["partitioner"] = dice.choices(("greedy-first-support", "branch-parallel", "cost-based"), (20, 3, 1))[0]
    if options["partitioner"] == "cost-based":
        options |= {"objective": dice.choice(("latency", "throughput")), "effort": 0.01}
    return options, fixed


def _keeps(feed, first, fixed):
    is_new = any(feed[name].shape != first[name].shape for name in feed)
    return is_new and all(feed[name].shape[axis] == first[name].shape[axis] for name, axis in fixed)


def _device(dice, number, case):
    share = dice.choice((0.5, 0.8, 1))
    ops = {op for op in case.ops if dice.chance(share)} | {"Identity"}
    if case.options["rewrite"]:
        ops = {op for op in ops if dice.chance(0.5)} | {op for op in _BASIC.split() if dice.chance(0.9)}
        ops |= {"Abs", "Erf", "Greater", "Less", "Log", "Pow", "Shape", "Sqrt", "Transpose", "Where"}
    device = {"name": f"npu{number}", "ops": sorted(ops), "static_shapes_only": dice.chance(0.3)}
    return device | ({"opset": dice.choice(OPSETS)} if dice.chance(0.5) else {})


def _add_conditions(dice, case):
    """Has the model rewritten for accelerators that take its operators only in some forms."""
    case.options["rewrite"] = True
    for device in case.devices[:-1]:
        if dice.chance(0.25):
            device["preset"] = dice.choice(("nnapi", "qnn-htp", "tidl", "coreml-neuralnetwork", "webgpu"))
            device["computes_in"] = device.get("computes_in", [])
            del device["ops"]
            continue
        rules = {op: _rule(dice, op) for op in sorted({*case.ops, *device["ops"]})}
        free = ["Identity", *(op for op in ("Reshape", "Cast", "Expand", "Squeeze", "Unsqueeze") if dice.chance(0.8))]
        device["ops"] = [*free, *(rule for op, rule in rules.items() if op not in free)]


def _rule(dice, op):
    rank = dice.choice((1, 2, 2, 3, 4, 4, 5))
    conditions = (
        {"max_rank": dice.choice((1, 2, 2, 3))},
        {"input_ranks": {0: [rank]}},
        {"input_ranks": {0: [rank]}},
        {"input_ranks": {0: [rank], 1: [rank]}},
        {"input_sizes": {0: {dice.choice((0, -1)): [1]}}},
        {"input_sizes": {at: {-1: list(range(2, 200))} for at in (0, 1)}},
        {"max_fixed_dim": dice.choice((3, 4, 6))},
        {"axes": [dice.choice((-1, 0, 1, 2))]},
        {"dtypes": dice.choice((["float32"], ["float32"], ["int32"], ["float32", "int64"]))},
        {"input_dtypes": {1: ["float32", "int32"]}},
        {"constant_inputs": [1, 2, 3, 4]},
    )
    return {"op": op} | dice.choice(conditions) | (dice.choice(conditions) if dice.chance(0.3) else {})


def _make_narrow(dice, case):
    """Lets the accelerators narrow numbers, and mostly gives the feeds as samples."""
    for device in case.devices[:-1]:
        device["computes_in"] = dice.choice(_NARROW_TYPES)
    case.options["min_sqnr_db"] = dice.choice((30, 30, 50, 70))
    if dice.chance(0.7):
        case.options["samples"] = [*(feed for feed, _ in case.runs), *_magnified(dice, case)]


def _magnified(dice, case):
    """The first feed with floats that a device must round, and may overflow on. Empty if it has no finite results."""
    if not set(case.ops).isdisjoint(TAKE_SETTINGS):
        return []
    factor = dice.choice((0.0013, 1.3, 130.1, 13001.3))
    feed = {name: np.array(x * factor, x.dtype) if x.dtype.kind == "f" else x for name, x in case.runs[0][0].items()}
    try:
        results = run_whole(case.model, feed)
    except Exception:  # onnxruntime's errors share no narrower class.
        return []
    arrays = [each for value in (*feed.values(), *results.values()) for each in arrays_in(value)]
    return [feed] if all(np.isfinite(each).all() for each in arrays if each.dtype.kind == "f") else []


def check(case, **settings):
    """The outcome. Raises if Partita refuses a valid model, a piece fails, or a result or a size is wrong.

    `settings` are those of the executor.
    """
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        bundle.mkdir()
        devices = devices_from({"devices": case.devices})
        request = PartitionRequest(saved(case.model, Path(scratch)), devices, parse_keywords(Options, case.options))
        try:
            partition_into(request, bundle)
        except InputError as error:
            if error.code == "accuracy-unknown" and ("samples" not in case.options or "empty, zero" in error.message):
                return UNMEASURED
            if _breaks_the_standard(case):
                return NOT_VALID
            raise
        plan = json.loads((bundle / "plan.json").read_text())
        if "samples" in case.options:
            _check_accuracy(case, bundle, plan["accuracy"]["sqnr_db"])
        with Executor.open(bundle, **settings) as executor:
            outcomes = [_judge(case, feed, executor.run(feed), want) for feed, want in case.runs]
        for _, want in case.runs:
            for tensor in plan["tensors"]:
                _check_sizes(tensor, want.get(tensor["name"]), want.get(f"{tensor['name']}_Shape"))
    return max(outcomes, key=(SAME, ROUNDED, UNWRITTEN).index)


def _judge(case, feed, got, want):
    if is_close(got, want):
        return SAME
    assert got.keys() == want.keys()
    differing = {name for name in want if not is_close(got[name], want[name])}
    unwritten = unwritten_tensors(case.model, feed)
    samples = [want, *noisy_results(case.model, case.dtypes, feed)]
    for name in sorted(differing - unwritten):
        assert is_among(got[name], [each[name] for each in samples]), f"{name} is {got[name]!r}, not {want[name]!r}"
    return UNWRITTEN if differing & unwritten else ROUNDED


def run_narrowed(bundle, devices, feed):
    """Runs the pieces as they were written, each narrowed as its device would compute it."""
    types = {each["name"]: each.get("computes_in") for each in devices}
    sessions = {
        each["file"]: session(
            narrowed_model(onnx.load(bundle / each["file"]), types[each["device"]]), reuses_memory=False
        )
        for each in json.loads((bundle / "plan.json").read_text())["subgraphs"]
        if types[each["device"]]
    }
    return run_bundle(bundle, feed, sessions)


def _check_accuracy(case, bundle, claimed):
    limit = case.options["min_sqnr_db"]
    assert min(claimed.values(), default=limit) >= limit
    for feed in case.options["samples"]:
        got, want = run_narrowed(bundle, case.devices, feed), run_whole(case.model, feed)
        wrong = {name for name in want if not _reaches(got[name], want[name], limit)}
        assert not wrong or wrong <= unwritten_tensors(case.model, feed), f"{sorted(wrong)} stay below {limit} dB"


def _reaches(got, want, decibels):
    """For other elements than floats, the share that differs counts as the noise."""
    got, want = arrays_in(got), arrays_in(want)
    if [each.shape for each in got] != [each.shape for each in want]:
        return False
    signal = noise = 0.0
    for mine, right in zip(got, want, strict=True):
        is_float = right.dtype.kind == "f"
        signal += np.square(right.astype(float)).sum() if is_float else right.size
        noise += np.square(mine.astype(float) - right).sum() if is_float else np.sum(mine != right)
    return noise <= signal / 10 ** (decibels / 10)


def _breaks_the_standard(case):
    """At the sizes of its first feed, by ONNX's own checker. Then Partita is right to refuse those sizes."""
    model = copy.deepcopy(case.model)
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, case.runs[0][0][value.name].shape, strict=True):
            dim.dim_value = size
    try:
        shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    except shape_inference.InferenceError:
        return True
    return False


def check_sizes_of(op, count, first_seed=0):
    """Holds inference to onnxruntime on `count` models around one operator. False if not enough could be drawn."""
    for seed in range(first_seed, first_seed + 20 * count):
        model, feeds = draw_model(Dice(f"{op} {seed}"), op)
        whole, runs = with_every_tensor_as_output(model), []
        for feed in feeds if model.graph.node else ():
            with contextlib.suppress(RefusedError):
                runs.append(run(whole, feed))
        if runs:
            with tempfile.TemporaryDirectory() as scratch:
                graph = read_onnx(saved(whole, Path(scratch)), ReadOptions()).graph
            for name, value in (item for values in runs for item in values.items()):
                _check_sizes({"op": op, "seed": seed, "shape": graph.tensors[name].shape}, value, None)
            if not (count := count - 1):
                return True
    return False


def check_bounds(model, feeds):
    """Holds the interval analysis to onnxruntime. Returns how many of the results were said to fit 32 bits."""
    with tempfile.TemporaryDirectory() as scratch:
        flow = Dataflow(read_onnx(saved(model, Path(scratch)), ReadOptions()))
        bounds = Bounds(flow)
        values = [*flow.inputs, *(value for each in flow.operations for value in each.writes)]
        claims = {value.name: interval for value in values if (interval := bounds.of(value))}
    whole, fitting = session(with_every_tensor_as_output(model)), 0
    for feed in feeds:
        try:
            results = dict(zip((output.name for output in whole.get_outputs()), whole.run(None, feed), strict=True))
        except Exception:  # An index is out of range, and onnxruntime's errors share no narrower class.
            continue
        for name, value in (feed | results).items():
            if name in claims and isinstance(value, np.ndarray) and value.size:
                low, high = claims[name]
                assert low <= value.min().item() <= value.max().item() <= high, f"{name} is {value}, not {low}..{high}"
                fitting += value.dtype == np.int64 and claims[name].magnitude < 2**31
    return fitting


def unwritten_tensors(model, feed):
    """The tensors whose values depend on memory that a kernel left unwritten, as a Conv of no channels does.

    glibc fills new memory with two patterns in turn, to show them.
    """
    if platform.libc_ver()[0] != "glibc":
        return set()
    runs = []
    try:
        for filling in (0x3F, 0xC1):
            ctypes.CDLL(None).mallopt(_M_PERTURB, filling)
            runs.append(run_whole(with_every_tensor_as_output(model), feed, reuses_memory=False))
    finally:
        ctypes.CDLL(None).mallopt(_M_PERTURB, 0)
    found = {name for name in runs[0] if not is_close(runs[0][name], runs[1][name])}
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and any(found.intersection(each.input) for each in nested([node])):
            found.update(node.output)
    return found


def _check_sizes(tensor, value, shape):
    shape = value.shape if isinstance(value, np.ndarray) else shape
    if shape is not None and tensor.get("shape") is not None:
        assert len(tensor["shape"]) == len(shape), (tensor, shape)
        sizes = zip(tensor["shape"], shape, strict=True)
        assert all(size == real or not isinstance(size, int) for size, real in sizes), (tensor, shape)
