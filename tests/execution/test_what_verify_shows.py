"""verify passes only what it has shown: each wrong model here gives the right outputs on some made-up inputs."""

import numpy as np
import onnx
import pytest

import partita
from benchmarks.real_models import download
from tests.support.bundles import bundle_of, devices_for, edit_plan
from tests.support.command import partita as command
from tests.support.decoders import decoder
from tests.support.onnx_models import floats, model_from, saved


def verified(folder, bundled, whole, ops, *flags, inputs=None):
    """The result for a bundle of one model, against another."""
    bundle = bundle_of(folder, bundled, devices_for(ops), *flags)
    return partita.verify(bundle, saved(whole, folder, "whole.onnx"), inputs)


def test_the_verdict_names_the_device_for_which_the_cpu_stood_in(tmp_path):
    model = model_from("g (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }")
    verify = ("verify", bundle_of(tmp_path, model, "qnn-htp"), "--model", tmp_path / "model.onnx")
    text = command(*verify).out
    assert text.startswith("OK: the cut is right, but this is no check of the device's results. The CPU stood in for")
    assert "runtime.provider" in text
    assert command(*verify, "--json").json()["stand_in"] == ["qnn-htp"]
    assert not partita.verify(bundle_of(tmp_path, model, devices_for()), model).stand_in


@pytest.mark.parametrize("source", ["x", "h"])
def test_an_approximation_hides_no_zeroed_weight(tmp_path, source):
    def model(weight):
        text = f"""g (float[4, 16] x) => (float[4, 16] h, float[4, 16] y) {{
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) a = HardSwish(d)
            r = QuantizeLinear(a, s, z) h = DequantizeLinear(r, s, z) y = MatMul({source}, w)
        }}"""
        return model_from(text, s=np.float32(0.1), z=np.int8(0), w=weight)

    right, ops = floats(16, 16) / 16, [{"op": op, "dtypes": ["int8"]} for op in ("HardSigmoid", "Mul")]
    flags = ("--rewrite", "--approximate")
    assert verified(tmp_path, model(right), model(right), ops, *flags).ok
    assert any(each.max_error for each in partita.load_plan(tmp_path / "bundle").rewrites)
    assert not partita.verify(tmp_path / "bundle", model(right * (1.01 if source == "x" else -1))).ok
    assert not verified(tmp_path, model(0 * right), model(right), ops, *flags).ok


def test_tiny_outputs_are_told_apart_in_a_plan_with_rewrites(tmp_path):
    def model(seed):
        text = "g (float[9] x) => (float[9] y) { m = Mul(x, w) a = Abs(m) y = Mul(a, tiny) }"
        return model_from(text, w=floats(9, seed=seed), tiny=np.float32(1e-6))

    assert verified(tmp_path, model(1), model(1), ["Mul", "Neg", "Max"], "--rewrite").ok
    assert partita.load_plan(tmp_path / "bundle").rewrites
    assert not partita.verify(tmp_path / "bundle", model(2)).ok


@pytest.mark.parametrize("inputs", [None, {"x": floats(9)}])
@pytest.mark.parametrize(
    "body",
    [
        "e = Exp(m) n = Sub(low, e) y = Sqrt(n)",
        "t = Tanh(m) keep = Less(t, low) y = Compress(t, keep)",
        "t = Tanh(m) y = Min(t, low)",
        "t = Tanh(m) keep = Less(t, low) kept = Where(keep, t, zero) y = Concat<axis = 0>(kept, w)",
    ],
)
def test_an_output_that_shows_nothing_does_not_pass(tmp_path, body, inputs):
    text = f"g (float[9] x) => (float[N] y, float[9] m) {{ m = Mul(x, w) {body} }}"
    model = model_from(text, w=floats(9), low=np.float32(-2), zero=np.float32(0))
    result = verified(tmp_path, model, model, ["Mul"], inputs=inputs)
    if inputs and "Concat" in body:
        assert result.ok, "The user's own inputs need only give more than one number."
    else:
        assert (result.ok, result.not_shown) == (False, ["y"])
        assert result.text().startswith('FAILED: nothing was shown about "y".')
        assert "--inputs" in result.text()


@pytest.mark.parametrize("last", ["y = Compress(p, keep)", "y = Where(keep, p, zero)"])
def test_other_inputs_are_tried_for_a_detector_that_finds_nothing_in_noise(tmp_path, last):
    def model(seed):
        text = f"g (float[32] x) => (float[N] y) {{ m = MatMul(x, w) p = Softmax(m) keep = Greater(p, least) {last} }}"
        return model_from(text, w=floats(32, 99, seed=seed) / 30, least=np.float32(0.25), zero=np.float32(0))

    assert verified(tmp_path, model(1), model(1), ["MatMul"]).ok
    result = partita.verify(tmp_path / "bundle", model(2))
    assert (result.ok, result.culprit.subgraph) == (False, 0)


def test_outputs_that_are_constant_by_construction_pass_and_are_compared(tmp_path):
    def model(value):
        text = """g (float[3] x, float gain) => (float[3] y, int64[1] size, float[2] weight, float fixed) {
            y = Neg(x) size = Shape(y) weight = Identity(w) fixed = Neg(gain)
        }"""
        return model_from(text, w=np.float32([value, value]))

    assert verified(tmp_path, model(0), model(0), ["Neg"], "--value", "gain=2").ok
    assert not partita.verify(tmp_path / "bundle", model(1)).ok


def attention(mask="attention_mask", table=None, query="wq", key="wk"):
    text = f"""g (int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, 8] y) {{
        e = Gather(table, input_ids) q = MatMul(e, {query}) k = MatMul(e, {key}) t = Transpose<perm = [0, 2, 1]>(k)
        ones = Max(attention_mask, one) f = Cast<to = 1>({mask}) u = Unsqueeze(f, one) bias = Log(u)
        s = MatMul(q, t) b = Add(s, bias) p = Softmax(b) y = MatMul(p, e)
    }}"""
    table = floats(3000, 8) * (1 if table is None else table[:, None])
    return model_from(text, table=table, wq=floats(8, 8, seed=1) / 4, wk=floats(8, 8, seed=2) / 4, one=[1])


@pytest.mark.parametrize("flags", [("--assume", "S=1"), ("--up-to", "S=4"), ("--dim", "S=16", "--dim", "B=1")])
def test_made_up_inputs_have_padding_ids_from_the_whole_table_and_several_sizes(tmp_path, flags):
    assert verified(tmp_path, attention(), attention(), ["MatMul"], *flags).ok
    faults = [{"mask": "ones"}, {"table": np.arange(3000) < 50}, {"table": np.arange(3000) < 2999}]
    for fault in [*faults, {"query": "wk", "key": "wq"}]:
        assert not partita.verify(tmp_path / "bundle", attention(**fault)).ok, fault


@pytest.mark.parametrize("fuser", [None, "none"])
def test_a_float16_bundle_with_large_outputs_passes_and_a_wrong_one_fails(tmp_path, fuser):
    def model(gain):
        text = "g (float16[8, 64] x) => (float16[8, 64] y) { m = MatMul(x, a) r = Relu(m) y = MatMul(r, b) }"
        return model_from(text, a=np.float16(floats(64, 64)), b=np.float16(gain * floats(64, 64, seed=1)))

    bundle = bundle_of(tmp_path, model(1), devices_for(["MatMul"]))
    assert [partita.verify(bundle, model(gain), fuser=fuser).ok for gain in (1, 1.02)] == [True, False]


def test_a_variant_that_could_not_be_checked_does_not_pass(tmp_path):
    model = model_from("g (float[N] x, int64 i) => (float y) { at = Sub(i, far) y = Gather(x, at) }", far=np.array(999))
    bundle = bundle_of(tmp_path, model, devices_for(["Sub"]), "--variant", "a:N=2", "--variant", "b:N=3")
    result = partita.verify(bundle, model, {"x": floats(2), "i": np.array(999)})
    assert (result.ok, result.variants["a"].ok, result.variants["b"].not_shown) == (False, True, ["y"])


def grouped_query(counts, length):
    """A cache of 16 tokens, fed embeddings. It takes a mask, or else the lengths themselves."""
    from_mask = """sum = ReduceSum<keepdims = 0>(attention_mask, one) less = Sub(sum, one)
        seqlens_k = Cast<to = 6>(less)
        size = Shape<start = 1>(attention_mask) all = Squeeze(size) total_sequence_length = Cast<to = 6>(all)"""
    text = f"""g (float[1, {length}, 16] inputs_embeds, {counts},
        float[1, 2, 16, 8] past_key, float[1, 2, 16, 8] past_value)
        => (float[1, {length}, 16] y, float[1, 2, 16, 8] present_key, float[1, 2, 16, 8] present_value) {{
        {from_mask * ("mask" in counts)} k = MatMul(inputs_embeds, w)
        y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            inputs_embeds, k, k, past_key, past_value, seqlens_k, total_sequence_length)
    }}"""
    return model_from(text, domains=["com.microsoft"], w=floats(16, 16), one=[1])


@pytest.mark.parametrize("length", ["S", 1])
@pytest.mark.parametrize(
    "counts",
    ["int64[1, T] attention_mask", "int64[1, 16] attention_mask", "int32[1] seqlens_k, int32 total_sequence_length"],
)
def test_a_fixed_buffer_is_checked_for_three_steps(tmp_path, counts, length):
    model = grouped_query(counts, length)
    result = verified(tmp_path, model, model, ["MatMul"], "--state", "auto")
    assert (result.ok, "over 3 steps" in result.text()) == (True, True), result.text()


def test_a_decoder_that_is_fed_embeddings_of_a_fixed_length_is_checked_for_three_steps(tmp_path):
    model = model_from("""g (float[1, 1, 4] inputs_embeds, float[1, T] attention_mask, float[1, 1, P, 4] past_key)
        => (float[1, 1, 1, 4] y, float[1, 1, T, 4] present_key) {
        one = Constant<value = int64[1] {1}>() key = Unsqueeze(inputs_embeds, one)
        present_key = Concat<axis = 2>(past_key, key) row = Unsqueeze(attention_mask, one) y = MatMul(row, present_key)
    }""")
    result = verified(tmp_path, model, model, ["MatMul"], "--state", "auto")
    assert (result.ok, "over 3 steps" in result.text()) == (True, True), result.text()


def test_caches_that_are_handed_to_the_wrong_inputs_fail(tmp_path):
    def cross(plan):
        first, second = plan["state"][:2]
        first["output"], second["output"] = second["output"], first["output"]

    bundle = bundle_of(tmp_path, decoder(), devices_for(), "--state", "auto")
    edit_plan(bundle, cross)
    result = partita.verify(bundle, decoder())
    assert (result.ok, "is not made from it" in result.text()) == (False, True)


def test_a_window_that_starts_empty_and_stays_so_fails(tmp_path):
    text = """g (float[1, 4] x, float[P, 4] past) => (float[4] y, float[P, 4] present) {
        all = Concat<axis = 0>(past, x) present = Slice(all, one, end) y = ReduceSum<keepdims = 0>(all, zero)
    }"""
    model = model_from(text, one=[1], end=[2**62], zero=[0])
    bundle = bundle_of(tmp_path, model, devices_for(), "--state", "present=past")
    assert partita.verify(bundle, model).ok
    edit_plan(bundle, lambda plan: plan["state"][0].update(growing_axes=[0]))
    result = partita.verify(bundle, model)
    assert (result.ok, "empty" in result.text()) == (False, True)


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.parametrize("fault", ["mask", "rows", "swap"])
def test_a_broken_minilm_fails_when_one_token_is_assumed(tmp_path, fault):
    broken = onnx.load(download("minilm"))
    graph = broken.graph
    if fault == "mask":
        for node in graph.node:
            node.input[:] = ["ones" if name == "attention_mask" else name for name in node.input]
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(1), "one"))
        graph.node.insert(0, onnx.helper.make_node("Sub", ["attention_mask", "attention_mask"], ["zeros"]))
        graph.node.insert(1, onnx.helper.make_node("Add", ["zeros", "one"], ["ones"]))
    elif fault == "rows":
        table = next(each for each in graph.initializer if "word_embeddings" in each.name)
        table.raw_data = table.raw_data[: 50 * 384 * 4].ljust(len(table.raw_data), b"\0")
    else:
        query, key = (next(n for n in graph.node if n.name.endswith(f"{part}/MatMul")) for part in ("query", "key"))
        query.input[1], key.input[1] = key.input[1], query.input[1]
    bundle = bundle_of(tmp_path, broken, devices_for(), "--assume", "sequence_length=1")
    assert not partita.verify(bundle, download("minilm")).outputs["last_hidden_state"].passed


def test_values_that_a_float16_cut_makes_equal_are_no_mismatch(tmp_path):
    model = model_from("g (float16[256] x, float16[256] z) => (bool[256] y) { s = Softplus(x) y = Equal(s, z) }")
    x = floats(256).astype("e")
    z = np.log1p(np.exp(x.astype("f"))).astype("e")
    # One element is equal in the whole model too, so that the output shows something.
    x[0] = z[0] = 100
    result = verified(tmp_path, model, model, ["Softplus"], inputs={"x": x, "z": z})
    assert result.outputs["y"].by_rounding
