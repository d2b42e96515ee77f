"""`max_memory_bytes` holds for every request. The oracle is the plan that `--up-to` makes for the request's sizes."""

import json
import re
import shutil

import numpy as np
import pytest

from partita import Executor, PartitaError, partition, verify
from tests.support.bundles import npz
from tests.support.command import partita
from tests.support.decoders import decoder
from tests.support.onnx_models import floats, model_from

RELU = model_from("g (float[1, N] x) => (float[1, N] y) { y = Relu(x) }")
FORMULAS = {
    "product": "g (float[B, S, 8] x) => (float[B, S] y) { t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, t) "
    "y = ReduceSum<keepdims=0>(s, one) }",
    "unnamed": "g (float[?, ?, 8] x) => (float[?, ?, ?] y) { t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(x, t) }",
    "sum": "g (float[A] x, float[B] z) => (float[?] y) { c = Concat<axis=0>(x, z, z) y = Neg(c) }",
    "flattened": "g (float[A, B] x) => (float[?] y) { f = Reshape(x, minus) y = Concat<axis=0>(f, f) }",
    "windows": "g (float[1, 1, H, W] x) => (float[1, 16, ?, ?] y) { c = Conv<strides=[2, 2]>(x, w) y = Relu(c) }",
    "selection": "g (float[A, B] x) => (int64[2, ?] y) { i = NonZero(x) y = Neg(i) }",
    "from a shape": "g (float[A] x) => (float[?, ?] y) { s = Shape(x) both = Concat<axis=0>(s, s) "
    "z = ConstantOfShape(both) y = Neg(z) }",
}


def cpu(limit):
    return [{"name": "cpu", "ops": "*", "max_memory_bytes": limit}]


def ones(*shape):
    return np.ones(shape, np.float32)


def needed_bytes(run, feed):
    with pytest.raises(PartitaError, match="max_memory_bytes") as refusal:
        run(feed)
    assert refusal.value.code == "bad-input"
    return int(re.search(r"needs (?:at least )?([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def test_a_feed_over_the_limit_is_refused_and_others_run(tmp_path):
    plan = partition(RELU, cpu(4096), out=tmp_path / "bundle")
    assert plan.warnings == []
    flags = ("run", tmp_path / "bundle", "--out", tmp_path / "out.npz", "--inputs")
    refused = partita(*flags, npz(tmp_path / "large.npz", x=ones(1, 10**6)))
    assert refused.status == 2
    assert 'needs 8,000,000 bytes on "cpu", whose max_memory_bytes is 4,096' in refused.err
    assert "--up-to N=1000000" in refused.err
    with Executor.open(tmp_path / "bundle") as executor:
        assert needed_bytes(executor.run, {"x": ones(1, 513)}) == 4104
        assert needed_bytes(lambda feed: list(executor.stream([feed])), {"x": ones(1, 513)}) == 4104
        assert [executor.run({"x": ones(1, size)})["y"].sum() for size in (512, 128, 0)] == [512, 128, 0]
    assert verify(tmp_path / "bundle", RELU, {"x": floats(1, 1000)}).ok


@pytest.mark.parametrize("kind", FORMULAS)
def test_the_need_is_that_of_a_plan_for_those_sizes(tmp_path, kind):
    constants = {"one": np.array([1]), "minus": np.array([-1]), "w": floats(16, 1, 4, 4)}
    model = model_from(FORMULAS[kind], **constants)
    plan = partition(model, cpu(2**40))
    limit = plan.instances[0].peak_bytes
    partition(model, cpu(limit), out=tmp_path / "bundle")
    random = np.random.default_rng(0)
    with Executor.open(tmp_path / "bundle") as executor:
        sizes, feed = {}, {}
        for tensor in (each for each in plan.tensors if each.role == "input"):
            labels = [size or f"{tensor.name}[{axis}]" for axis, size in enumerate(tensor.shape)]
            for label in (each for each in labels if isinstance(each, str)):
                sizes.setdefault(label, plan.assumptions.dimensions[label] + 2 * int(random.integers(1, 40)))
            feed[tensor.name] = ones(*[sizes.get(label, label) for label in labels])
        assert needed_bytes(executor.run, feed) == partition(model, cpu(2**40), up_to=sizes).instances[0].peak_bytes


@pytest.mark.parametrize("assumed", [1, 2, 20])
@pytest.mark.parametrize(
    ("cut", "start", "end", "step"),
    [
        *(("a = Slice(x, start, end, one, step)", *bounds) for bounds in [(-1, 2**63 - 1, 1), (0, 16, 1), (1, -1, 3)]),
        ("a, i = TopK<axis=1>(x, one)", 0, 0, 0),
    ],
)
def test_what_constants_cut_out_does_not_grow_in_proportion(tmp_path, cut, start, end, step, assumed):
    """A decoder that gives only its last token's logits needs little more for a long prompt."""
    constants = {
        name: np.array([value]) for name, value in {"start": start, "end": end, "step": step, "one": 1}.items()
    }
    text = f"g (float[1, N, 8] x) => (float[1, ?, 512] y) {{ {cut} y = MatMul(a, w) }}"
    model = model_from(text, w=floats(8, 512), **constants)
    limit = partition(model, cpu(2**40), up_to={"N": 300}).instances[0].peak_bytes
    partition(model, cpu(limit), assume={"N": assumed}, out=tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle") as executor:
        executor.run({"x": ones(1, 300, 8)})
        larger = partition(model, cpu(2**40), up_to={"N": 305}).instances[0].peak_bytes
        assert needed_bytes(executor.run, {"x": ones(1, 305, 8)}) == larger


def test_one_dimension_may_grow_where_another_shrinks_and_up_to_covers_only_its_own(tmp_path):
    model = model_from("g (float[A, B] x) => (float[A, B] y) { y = Relu(x) }")
    partition(model, cpu(8000), assume={"A": 10}, up_to={"B": 100}, out=tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle") as executor:
        assert executor.run({"x": ones(500, 2)})["y"].sum() == 1000
        assert needed_bytes(executor.run, {"x": ones(11, 100)}) == 8800


def test_a_cache_grows_until_the_limit_and_the_refused_step_changes_nothing(tmp_path):
    options = {"state": "auto", "assume": {"length": 1, "past_key_values": 2}}
    limit = partition(decoder(), cpu(2**40), state="auto", up_to={"length": 1, "past_key_values": 9})
    partition(decoder(), cpu(limit.instances[0].peak_bytes), out=tmp_path / "bundle", **options)
    feed = {"input_ids": np.array([[1]])}
    with Executor.open(tmp_path / "bundle") as executor, executor.sequence() as sequence:
        for _ in range(10):
            sequence.run(feed)
        with pytest.raises(PartitaError, match="start a new sequence"):
            sequence.run(feed)
        assert sequence.state["past_key_values.0.key"].shape == (1, 1, 10, 64)


@pytest.mark.parametrize("is_closed", [True, False])
def test_the_state_of_other_open_sequences_leaves_less_room(tmp_path, is_closed):
    sizes = {"state": "auto", "up_to": {"length": 1, "past_key_values": 9}}
    peak = partition(decoder(), cpu(2**40), **sizes).instances[0].peak_bytes
    partition(decoder(), cpu(peak), out=tmp_path / "bundle", **sizes)
    feed = {"input_ids": np.array([[1]])}
    with Executor.open(tmp_path / "bundle") as executor, executor.sequence() as long:
        short = executor.sequence()
        for _ in range(3):
            short.run(feed)
            long.run(feed)
        with pytest.raises(PartitaError, match=r"other sequences hold 9,216"):  # noqa: PT012
            for _ in range(7):
                long.run(feed)
        if is_closed:
            short.close()
        else:
            del short
        while long.state["past_key_values.0.key"].shape[2] < 10:
            long.run(feed)


@pytest.mark.parametrize(
    "maker",
    [
        "z = ConstantOfShape(n)",
        "z = Expand(x, n)",
        "z = Tile(x, n)",
        'z = Resize(x, "", "", n)',
        "s = Squeeze(n) f = Cast<to=1>(s) z = Range(zero, f, one)",
    ],
)
def test_an_input_that_is_a_size_is_refused_before_anything_is_allocated(tmp_path, maker):
    text = f"g (float[1] x, int64[1] n) => (float[1] y) {{ {maker} a = Abs(z) y = ReduceMax(a) }}"
    partition(model_from(text, zero=np.float32(0), one=np.float32(1)), cpu(4096), out=tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle") as executor:
        assert needed_bytes(executor.run, {"x": ones(1), "n": np.array([10**12])}) // 10**12 == 8
        assert executor.run({"x": ones(1), "n": np.array([500])})["y"].shape == (1,)


@pytest.mark.parametrize(("start", "step"), [(0, 160), (10_000, 1), (-7, 3)])
def test_a_range_is_as_long_as_its_start_and_step_make_it(tmp_path, start, step):
    text = "g (int64 n) => (int64[1] y) { r = Range(start, n, step) a = Abs(r) y = ReduceMax(a) }"
    partition(model_from(text, start=np.int64(start), step=np.int64(step)), cpu(4096), out=tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle") as executor:
        assert executor.run({"n": np.array(start + 250 * step)})["y"] == start + 249 * step
        assert needed_bytes(executor.run, {"n": np.array(start + 10**9 * step)}) // 10**9 == 16


@pytest.mark.parametrize("limited", ["maker", "reader"])
def test_a_size_that_is_computed_from_values_is_checked_at_the_cut(tmp_path, limited):
    model = model_from("g (int64[1] n) => (float[1] y) { m = Abs(n) z = ConstantOfShape(m) y = ReduceSum(z) }")
    devices = [{"name": "maker", "ops": ["Abs", "ConstantOfShape"]}, {"name": "reader", "ops": "*"}]
    devices = [each | {"max_memory_bytes": 4096} if each["name"] == limited else each for each in devices]
    partition(model, devices, out=tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle") as executor:
        assert needed_bytes(executor.run, {"n": np.array([10**5])}) >= 4 * 10**5
        assert executor.run({"n": np.array([1000])})["y"] == 0


def test_an_input_of_unknown_rank_counts_by_its_bytes(tmp_path):
    partition(model_from("g (float[] x) => (float[] y) { y = Relu(x) }"), cpu(4096), out=tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle") as executor:
        assert needed_bytes(executor.run, {"x": ones(10, 10, 10)}) == 8000
        assert executor.run({"x": ones(8, 8, 8)})["y"].sum() == 512


@pytest.mark.parametrize(("sizes", "overlaps"), [([100, 100], True), ([1000, 100], False), ([100, 1000], False)])
def test_only_as_many_requests_run_at_once_as_fit(tmp_path, sizes, overlaps):
    """The first device keeps `a` until the second has read it. The first request then stays in its loop for long."""
    model = model_from("""g (float[N] x, int64 n) => (float[N] y) {
        a = Neg(x)
        y = Loop(n, "", a) <body = b (int64 i, bool c, float[N] v) => (bool c2, float[N] v2) {
            c2 = Identity(c) v2 = Neg(v)
        }>
    }""")
    devices = [{"name": "first", "ops": ["Neg"], "max_memory_bytes": 9000}, {"name": "cpu", "ops": "*"}]
    partition(model, devices, out=tmp_path / "bundle")
    feeds = [{"x": ones(size), "n": np.array(trips)} for size, trips in zip(sizes, (50_000, 0), strict=True)]
    with Executor.open(tmp_path / "bundle", in_flight=2, trace=tmp_path / "trace.json", on_trace=len) as executor:
        assert [len(each["y"]) for each in executor.stream(feeds)] == sizes
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    loop = max(events, key=lambda each: each["dur"])
    assert (sum(each["ts"] < loop["ts"] + loop["dur"] - 1 for each in events) == 3) == overlaps


def test_without_its_problem_file_a_bundle_takes_only_the_planned_sizes(tmp_path):
    partition(RELU, cpu(4096), out=tmp_path / "bundle")
    (tmp_path / "bundle" / "problem.json").unlink()
    with Executor.open(tmp_path / "bundle") as executor:
        assert executor.run({"x": ones(1, 100)})["y"].sum() == 100
        with pytest.raises(PartitaError, match=r"problem\.json can't be read"):
            executor.run({"x": ones(1, 129)})


def test_the_limit_holds_after_the_folder_is_gone(tmp_path):
    partition(RELU, cpu(4096), out=tmp_path / "bundle")
    with Executor.open(tmp_path / "bundle") as executor:
        shutil.rmtree(tmp_path / "bundle")
        assert executor.run({"x": ones(1, 512)})["y"].sum() == 512
