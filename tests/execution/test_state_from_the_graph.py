"""What is state, and how it starts, follow from the graph. Most of these models sum all that they were fed."""

import hashlib

import numpy as np
import onnxruntime
import pytest

import partita
from partita import Executor, PartitaError
from tests.support.decoders import carrying_state
from tests.support.onnx_models import CPU, floats, model_from, npu, saved

ONES = {"x": np.ones((1, 1), np.float32)}
INDEXES = {"zero": [0], "one": [1], "two": [2], "four": [4], "last_two": [-2], "end": [2**62]}
INDEXES |= {"nothing": 0, "unit": 1, "window": 500}
JOINED = "all = Concat<axis=1>(past, x)  y = ReduceSum<keepdims=0>(all)"


def bundle_of(folder, model, devices=(CPU,), state="auto", **options):
    partita.partition(saved(model, folder), list(devices), out=folder / "bundle", state=state, **options)
    return folder / "bundle"


def summing(renewal, past="past_sequence_length", new="1"):
    text = f"g (float[1,{new}] x, float[1,{past}] past) => (float y, float[1,?] present) {{ {JOINED}  {renewal} }}"
    return model_from(text, **INDEXES)


def three_steps(bundle, state=None):
    with Executor.open(bundle) as executor, executor.sequence(state) as sequence:
        return [sequence.run(ONES)["y"].item() for _ in range(3)]


@pytest.mark.parametrize("new", ["1", "T"])
@pytest.mark.parametrize(
    "renewal",
    [
        "present = Slice(all, one, end, one)",
        "newest = Concat<axis=1>(x, past)  last = Neg(one)  present = Slice(newest, zero, last, one)",
        "n = Shape<start=1>(x)  present = Slice(all, n, end, one)",
        "n = Shape<start=1>(past)  m = Neg(n)  present = Slice(all, m, end, one)",
        "n = Shape<start=1>(past)  sizes = Concat<axis=0>(one, n)  old, present = Split<axis=1>(all, sizes)",
    ],
)
def test_a_cache_that_drops_its_oldest_rows_asks_for_a_first_value(tmp_path, renewal, new):
    bundle = bundle_of(tmp_path, summing(renewal, new=new))
    assert partita.load_plan(bundle).state[0].growing_axes == []
    with pytest.raises(PartitaError, match=r'state "past".*Give its first value'):
        three_steps(bundle)
    assert three_steps(bundle, {"past": np.zeros((1, 4), np.float32)}) == [1, 2, 3]


def test_a_cache_that_stays_empty_though_it_seemed_to_grow_is_refused(tmp_path):
    renewal = "m = ReduceMax<keepdims=0>(x, one)  n = Cast<to=7>(m)  present = Slice(all, n, end, one)"
    bundle = bundle_of(tmp_path, summing(renewal))
    with pytest.raises(PartitaError, match='"past" started empty, and a step leaves it so'):
        three_steps(bundle)
    assert three_steps(bundle, {"past": np.zeros((1, 4), np.float32)}) == [1, 2, 3]


@pytest.mark.parametrize(("past", "assume"), [("P", {}), ("?", {}), ("T", {}), ("batch", {}), ("P", {"P": 2})])
@pytest.mark.parametrize(
    "renewal",
    [
        "present = Identity(all)",
        "present = Slice(all, last_two, end, one)",
        "s = Shape(all)  flat = Reshape(all, s)  present = Abs(flat)",
        "n = Shape<start=1>(all)  d = Sub(n, four)  m = Max(d, zero)  present = Slice(all, m, end, one)",
        """s = Shape(all)  n = Gather(s, unit)  d = Sub(n, window)  m = Max(d, nothing)  r = Range(m, n, unit)
           present = Gather<axis=1>(all, r)""",
        """c = Cast<to=9>(y)  present = If(c) <then_branch = a () => (p) { p = Concat<axis=1>(past, x) },
                                              else_branch = b () => (q) { q = Identity(x) }>""",
    ],
)
def test_a_cache_that_grows_starts_empty_whatever_its_axis_is_called(tmp_path, renewal, past, assume):
    bundle = bundle_of(tmp_path, summing(renewal, past, new="T"), assume=assume)
    assert partita.load_plan(bundle).state[0].growing_axes == [1]
    assert three_steps(bundle) == [1, 2, 3]


@pytest.mark.parametrize(
    "node",
    [
        'com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, "", "", "", past_key, past_value)',
        'Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, "", past_key, past_value)',
    ],
)
def test_an_attention_operators_cache_grows(tmp_path, node):
    text = f"""g (float[B,T,16] x, float[n,2,P,8] past_key, float[n,2,P,8] past_value)
        => (float[B,T,16] y, present_key, present_value) {{ y, present_key, present_value = {node} }}"""
    plan = partita.partition(model_from(text, 23, domains=["com.microsoft"]), [CPU], state="auto")
    assert [(each.growing_axes, each.unsized_axes) for each in plan.state] == [([2], [])] * 2


@pytest.mark.parametrize("reader", ["Concat<axis=1>(past, present)", "Add(past, present)", "Neg(present)"])
def test_a_cache_that_holds_only_the_new_tokens_is_refused(tmp_path, reader):
    model = model_from(f"""g (float[1,T] x, float[1,P] past) => (float y, float[1,T] present) {{
        n = Size(past)  f = Cast<to=1>(n)  moved = Add(x, f)  present = Mul(moved, x)
        all = {reader}  y = ReduceSum<keepdims=0>(all) }}""")
    with pytest.raises(PartitaError, match=r'"present=past".*only the new tokens') as caught:
        partita.partition(model, [CPU], state="auto")
    assert caught.value.field == "state"
    assert partita.partition(model, [CPU], state="present=past").state[0].growing_axes == []


def beside_a_cache(name, output, nodes, dtype="int64"):
    return model_from(
        f"""g (float[1,1] x, float[1] cached, {dtype}[1] {name})
            => (float[1] y, float[1] new_cached, {dtype}[1] {output}) {{
            row = Squeeze(x, zero)  new_cached = Add(cached, row)  {nodes}  y = Cast<to=1>({output}) }}""",
        **INDEXES,
    )


@pytest.mark.parametrize(
    ("name", "output", "nodes", "dtype"),
    [
        ("processed_lens", "new_processed_lens", "new_processed_lens = Add(processed_lens, one)", "int64"),
        ("offset", "offset_out", "n = Shape<start=1>(x)  offset_out = Add(n, offset)", "int64"),
        ("peak", "new_peak", "new_peak = Max(peak, new_cached)", "float"),
    ],
)
def test_a_counter_beside_the_caches_is_state(tmp_path, name, output, nodes, dtype):
    assert three_steps(bundle_of(tmp_path, beside_a_cache(name, output, nodes, dtype))) == [1, 2, 3]


def test_a_result_that_is_named_after_an_input_is_left_out_with_a_warning():
    model = beside_a_cache("audio_in", "audio_out", "audio_out = Add(audio_in, cached)", "float")
    plan = partita.partition(model, [CPU], state="auto")
    assert [each.input for each in plan.state] == ["cached"]
    assert any("add --state audio_out=audio_in" in each for each in plan.warnings)


@pytest.mark.parametrize("sides", ["height, width", '"height//2", "width//2"'])
def test_a_recurrent_map_of_half_the_frames_size(tmp_path, sides):
    text = f"""g (float[1,1,height,width] x, float[1,1,{sides}] hidden) => (float y, float[1,1,?,?] new_hidden) {{
        half = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  s = Shape(half)  wide = Expand(hidden, s)
        new_hidden = Add(wide, half)  y = ReduceMax<keepdims=0>(new_hidden) }}"""
    frame = {"x": np.ones((1, 1, 8, 8), np.float32)}
    with Executor.open(bundle_of(tmp_path, model_from(text))) as executor:
        sequence = executor.sequence()
        if "//" not in sides:
            with pytest.raises(PartitaError, match=r'state "hidden" was guessed from the feed as \[1, 1, 8, 8\]'):
                sequence.run(frame)
            sequence = executor.sequence({"hidden": np.zeros((1, 1, 1, 1), np.float32)})
        assert [sequence.run(frame)["y"] for _ in range(3)] == [1, 2, 3]


def test_a_buffer_whose_length_no_feed_tells_is_not_given_the_batchs(tmp_path):
    text = """g (float[B,1] x, float[size] memory) => (float y, new_memory) {
        y = ReduceSum<keepdims=0>(x)  new_memory = Add(memory, y) }"""
    with pytest.raises(PartitaError, match=r'state "memory".*Give its first value'):
        three_steps(bundle_of(tmp_path, model_from(text)))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gemm(h, w, x)  h_out = Identity(y)",
        "a = Concat<axis=1>(x, h)  b = Concat<axis=0>(w, w)  h_out = MatMul(a, b)  y = Neg(a)",
        "a = MatMul(h, w)  y = Add(a, x)  h_out = Tanh(h)",
    ],
)
def test_an_axis_that_the_graph_lines_up_with_a_feeds_has_its_size(tmp_path, nodes):
    text = f"g (float[rows,4] x, float[n,4] h) => (y, h_out) {{ {nodes} }}"
    with Executor.open(bundle_of(tmp_path, model_from(text, w=floats(4, 4)))) as executor:
        sequence = executor.sequence()
        sequence.run({"x": floats(3, 4)})
        assert sequence.state["h"].shape == (3, 4)


def erf_cell():
    return model_from("""g (float[256,64] x, float[64,64] h) => (float[256,64] y, float[64,64] h2) {
        y = MatMul(x, h)  m = ReduceMean(x)  a = Add(h, m)  h2 = Erf(a) }""")


def fast_npu(*ops, **fields):
    return [npu(*ops, gflops=1000, link={"gb_per_s": 10}, **fields)[0], {**CPU, "gflops": 0.1}]


@pytest.mark.parametrize("options", [{}, {"rewrite": True}, {"objective": "throughput"}])
def test_state_moves_where_that_is_faster(tmp_path, options):
    model, devices = saved(erf_cell(), tmp_path), fast_npu("MatMul", "Add")
    plain = partita.partition(model, devices, partitioner="cost-based", **options)
    bundle = bundle_of(tmp_path, model, devices, "h2=h", partitioner="cost-based", **options)
    plan = partita.load_plan(bundle)
    assert (plan.state[0].device, plan.predicted.latency_ms) == (None, plain.predicted.latency_ms)
    kept = partita.partition(model, devices, state="h2=h", **options)
    assert kept.state[0].device == "cpu"
    assert kept.predicted.lower_bound_ms <= plan.predicted.latency_ms < kept.predicted.latency_ms / 5
    assert "state" not in [group.cause for group in partita.explain(bundle, advice=True).groups]
    whole = carrying_state(onnxruntime.InferenceSession(model), plan, {"h": np.zeros((64, 64), np.float32)})
    with Executor.open(bundle) as executor, executor.sequence() as sequence:
        for seed in range(3):
            feed = {"x": floats(256, 64, seed=seed)}
            np.testing.assert_allclose(sequence.run(feed)["y"], whole(feed)["y"], atol=1e-4)


def test_each_state_moves_or_stays_by_itself_and_in_all_variants():
    model = model_from("""g (float[n,64] x, float[64,64] h, float[512,512] big) => (y, h2, big2) {
        y = MatMul(x, h)  m = ReduceMean(x)  a = Add(h, m)  h2 = Erf(a)  b = MatMul(big, big)  big2 = Add(b, big) }""")
    variants = {"few": {"n": 128}, "many": {"n": 256}}
    options = {"partitioner": "cost-based", "state": ["h2=h", "big2=big"], "variant": variants}
    for plan in partita.partition(model, fast_npu("MatMul", "Add"), **options).by_variant().values():
        assert [each.device for each in plan.state] == [None, "npu"]


def test_state_moves_where_no_instance_can_hold_all_its_nodes():
    text = "g (float[1,64] h) => (float[1,64] h2) { a = MatMul(h, v)  h2 = MatMul(a, w) }"
    model = model_from(text, v=floats(64, 64), w=floats(64, 64, seed=1))
    devices = [{**CPU, "count": 2, "max_weight_bytes": 20_000}]
    assert partita.partition(model, devices, partitioner="cost-based", state="h2=h").state[0].device is None


def test_a_stored_plan_keeps_the_state_that_auto_found_when_it_was_made(tmp_path):
    bundle = bundle_of(tmp_path, summing("present = Mul(x, x)"), state="present=past")
    record = (bundle / "problem.json").read_bytes()
    with_auto = record.replace(b'"present=past"', b'"auto"')
    (bundle / "problem.json").write_bytes(with_auto)
    old, new = (hashlib.sha256(each).hexdigest() for each in (record, with_auto))
    (bundle / "plan.json").write_text((bundle / "plan.json").read_text().replace(old, new))
    assert old != new
    assert "Concat" in partita.explain(bundle, node="Concat_0").text()
