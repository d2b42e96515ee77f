"""Random graphs, cut under random support, give the whole model's outputs."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from tests.support.onnx_models import CPU, cut, floats, model_from, read_options, saved
from tests.support.onnx_oracle import assert_same, contradictions, run_bundle, run_whole, with_every_tensor_as_output

pytestmark = pytest.mark.slow

# Each makes {o}, of shape [n, 4], from tensors {a} and {b} of that shape.
BLOCKS = [
    "{o} = Relu({a})",
    "{o} = Tanh({a})",
    "{o} = Add({a}, {b})",
    "{o} = Mul({a}, {b})",
    "{o} = MatMul({a}, w)",
    "{o} = Softmax({a})",
    '{o} = Clip({a}, "", scale)',
    "{o}k = Constant <value_float = 0.5> ()  {o} = Sub({a}, {o}k)",
    "{o}c = Concat <axis = 1> ({a}, {b})  {o}, {o}unread = Split <axis = 1, num_outputs = 2> ({o}c)",
    "{o}s = Shape({b})  {o}f = Reshape({a}, flat)  {o} = Reshape({o}f, {o}s)",
    "{o}m = ReduceMean({a}, axes)  {o}s = Shape({b})  {o} = Expand({o}m, {o}s)",
    "{o}g = Greater({a}, {b})  {o} = Where({o}g, {a}, {b})",
    "{o}q = SequenceConstruct({a}, {b})  {o} = SequenceAt({o}q, one)",
    "{o}q = QuantizeLinear({a}, scale)  {o} = DequantizeLinear({o}q, scale)",
    "{o}q = QuantizeLinear({a}, scale)  {o}d = DequantizeLinear({o}q, scale)  {o}r = Relu({o}d) "
    "{o}p = QuantizeLinear({o}r, scale)  {o}e = DequantizeLinear({o}p, scale)  {o} = Add({o}e, {o}d)",
    "{o}k = Identity(scale)  {o}q = QuantizeLinear({a}, {o}k)  {o}c = Cast <to = 2> ({o}q) "
    "{o}d = DequantizeLinear({o}c, {o}k)  {o}s = Add({o}d, {o}d)  {o}r = Relu({o}s) "
    "{o}p = QuantizeLinear({o}r, scale)  {o} = DequantizeLinear({o}p, scale)",
    "{o} = If <then_branch = t () => (float[n,4] {o}t) {{ {o}t = MatMul({a}, w) }},"
    " else_branch = e () => (float[n,4] {o}e) {{ {o}e = Relu({b}) }}> (c)",
]
OPS = sorted({word.partition("(")[0] for block in BLOCKS for word in block.split() if word[0].isupper()})
FLAGS = [[], ["--dim", "n=3"], ["--shape", "t0=3x4", "--value", "c=true"]]


@st.composite
def models(draw):
    count = draw(st.integers(1, 10))
    earlier = [st.integers(0, made + 1).map("t{}".format) for made in range(count)]
    lines = [
        draw(st.sampled_from(BLOCKS)).format(o=f"t{n + 2}", a=draw(pick), b=draw(pick))
        for n, pick in enumerate(earlier)
    ]
    outputs = {count + 1, *draw(st.lists(st.integers(0, count + 1), max_size=3))}
    text = f"""g (float[n,4] t0, float[n,4] t1, bool c) => ({", ".join(f"float[n,4] t{n}" for n in outputs)}) {{
        {" ".join(draw(st.permutations(lines)))} }}"""
    return model_from(text, w=floats(4, 4), scale=np.float32(0.05), flat=[-1], axes=[1], one=1)


DEVICE = st.fixed_dictionaries(
    {"ops": st.lists(st.booleans(), min_size=len(OPS), max_size=len(OPS)).map(lambda keep: list(np.array(OPS)[keep]))},
    optional={"opset": st.sampled_from([11, 13, 21]), "static_shapes_only": st.just(True)},
)


@settings(max_examples=150)
@given(models(), st.lists(DEVICE, min_size=1, max_size=2), st.sampled_from(FLAGS))
def test_a_random_graph_under_random_support(tmp_path, model, devices, flags):
    devices = [device | {"name": f"npu{n}"} for n, device in enumerate(devices) if device["ops"]]
    feed = {"t0": floats(3, 4), "t1": floats(3, 4, seed=1), "c": np.array(True)}
    result = cut(tmp_path, model, [*devices, CPU], feed, *flags)
    for device in devices:
        in_units = {"QuantizeLinear", "DequantizeLinear", *(["Relu"] if "Add" in device["ops"] else [])}
        assert set(result.ops_on(device["name"])) <= {*device["ops"], *in_units}


@settings(max_examples=40)
@given(models(), st.sampled_from(FLAGS), st.data())
def test_a_random_part_gives_the_whole_models_tensors(tmp_path, model, flags, data):
    feed = {"t0": floats(3, 4), "t1": floats(3, 4, seed=1), "c": np.array(True)}
    values = feed | run_whole(with_every_tensor_as_output(model), feed)
    reads = {name: node.input for node in model.graph.node for name in node.output}
    end = data.draw(st.sampled_from(sorted(name for name in reads if name[1:].isdigit())))
    earlier, pending = set(), list(reads[end])
    while pending:
        earlier.add(name := pending.pop())
        pending += set(reads.get(name, ())) - earlier
    # A block's result may be that of a DequantizeLinear, whose unit would be cut.
    whole = {node.output[0] for node in model.graph.node if node.op_type != "DequantizeLinear"}
    start = data.draw(st.sampled_from([None, *sorted(name for name in earlier & whole if name[1:].isdigit())]))
    assume(not any(node.op_type == "QuantizeLinear" and node.input[0] == end for node in model.graph.node))
    devices = [{"name": "npu", "ops": OPS[::2]}, CPU]
    result = cut(tmp_path, model, devices, None, *flags, "--end", end, *(["--start", start] if start else []))
    given = {name: values[name] for name in result.plan["inputs"]}
    assert_same(run_bundle(result.bundle, given), {end: values[end]})


INDEX = st.sampled_from([0, 1, 2, -1, -2, 100, -100, 2**63 - 1, -(2**63)])
# Each makes {o}, of rank 2, from {a} and from the sizes {h} and {w} of other tensors.
SHAPE_BLOCKS = [
    "{o} = Transpose({a})",
    "{o} = Concat <axis = 0> ({a}, {a})",
    "{o} = Slice({a}, {i}, {j}, one)",
    "{o} = Slice({a}, {i}, {j}, zero, minus)",
    "{o} = Slice({a}, {i}, {h}, zero)",
    "{o} = Slice({a}, {h}, {j}, one)",
    "{o}s = Concat <axis = 0> ({h}, {w})  {o} = ConstantOfShape({o}s)",
    "{o}s = Concat <axis = 0> ({h}, zero, one, {w})  {o} = Pad({a}, {o}s)",
    "{o}s = Concat <axis = 0> (one, {w})  {o} = Tile({a}, {o}s)",
    "{o}s = Concat <axis = 0> (minus, one)  {o} = Reshape({a}, {o}s)",
    "{o}d = Sub({h}, {w})  {o}m = Max({o}d, one)  {o}s = Concat <axis = 0> ({o}m, one)  {o} = ConstantOfShape({o}s)",
    "{o}d = Div({h}, two)  {o}p = Mul({o}d, {w})  {o}s = Concat <axis = 0> ({o}p, two)  {o} = ConstantOfShape({o}s)",
    "{o}l = Less({h}, {w})  {o}m = Where({o}l, one, two)  {o}s = Concat <axis = 0> ({o}m, {h}) "
    "{o} = ConstantOfShape({o}s)",
]


@st.composite
def shape_programs(draw):
    lines, weights = [], {"zero": [0], "one": [1], "two": [2], "minus": [-1]}
    count = draw(st.integers(1, 5))
    for n in range(count):
        a, h, w = (f"t{draw(st.integers(0, n))}" for _ in range(3))
        weights |= {f"i{n}": [draw(INDEX)], f"j{n}": [draw(INDEX)]}
        block = draw(st.sampled_from(SHAPE_BLOCKS)).format(
            o=f"t{n + 1}", a=a, h=f"h{n}", w=f"w{n}", i=f"i{n}", j=f"j{n}"
        )
        lines.append(f"h{n} = Shape <end = 1> ({h})  w{n} = Shape <start = 1> ({w})  {block}")
    return model_from(f"g (float[rows,columns] t0) => () {{ {' '.join(lines)} }}", **weights)


@settings(max_examples=300)
@given(shape_programs(), st.integers(1, 4), st.integers(1, 4), st.sampled_from([(), ("rows",), ("rows", "columns")]))
def test_inferred_sizes_hold_for_every_input(tmp_path, model, rows, columns, fixed):
    model, sizes = with_every_tensor_as_output(model), {"rows": rows, "columns": columns}
    values = run_whole(model, {"t0": floats(rows, columns)})
    read = read_onnx(saved(model, tmp_path), read_options(dim={name: sizes[name] for name in fixed}))
    written = {size for tensor in read.graph.tensors.values() for size in tensor.shape if isinstance(size, str)}
    assert not contradictions(read.graph, values, {size: eval(size, {}, sizes) for size in written})
    for name, value in values.items():
        if (known := read.value_of(name)) is not None:
            np.testing.assert_array_equal(known, value, strict=True)
    assert len(fixed) < 2 or all(tensor.is_static for tensor in read.graph.tensors.values())
