"""`--cache` gives a decoder a fixed cache that computes what the growing one did, or says what is in the way."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import partita
from tests.support.causal_decoders import PARTS, POSITIONS, causal_decoder, decoder_steps, grouped_decoder
from tests.support.decoders import decoder, recurrent
from tests.support.onnx_models import CPU, floats, model_from, refusal, saved

STATIC = [{"name": "npu", "ops": "*", "static_shapes_only": True}, CPU]
GROUPED = "com.microsoft:GroupQueryAttention"
WITHOUT_GROUPED = [{**STATIC[0], "except_ops": [GROUPED]}, CPU]
# A prompt of two chunks and a padded one, tokens, and a padded chunk that fills the cache.
COUNTS = (11, 1, 1, 5, 2)


def assert_runs_as_the_original(folder, model, counts=COUNTS, mask=None, devices=STATIC, **options):
    options = {"cache": sum(counts), "prompt_chunk": 4, **options}
    plan = partita.partition(saved(model, folder), devices, out=folder / "bundle", **options)
    assert {each.device for variant in plan.by_variant().values() for each in variant.subgraphs} == {"npu"}
    is_real = np.ones((1, sum(counts)), bool) if mask is None else np.array(mask, bool)
    with partita.Executor.open(folder / "bundle") as executor, executor.sequence() as sequence:
        for (feed, wanted), end, count in zip(
            decoder_steps(model, counts, mask), np.cumsum(counts), counts, strict=True
        ):
            real = is_real[:, end - count : end]
            np.testing.assert_allclose(sequence.run(feed)["logits"][real], wanted["logits"][real], atol=2e-4)
        if mask is None:
            for part in PARTS:
                np.testing.assert_allclose(
                    sequence.state[f"past_key_values.{part}"], wanted[f"present.{part}"], atol=2e-4
                )
    return plan


def edited(model, text, outputs=(), **weights):
    """The model with the nodes in `text`, each in the place of any that has its output, and with more outputs."""
    extra = model_from(f"g () => () {{ {text} }}", **weights).graph
    for node in extra.node:
        node.name = node.output[0]
    kept = [node for node in model.graph.node if node.name not in {each.name for each in extra.node}]
    graph = model.graph
    nodes = onnx.helper.make_graph([*kept, *extra.node], "g", [], []).node
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(extra.initializer)
    graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs)
    return model


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"window": 3},
        {"positions": "alibi", "window": 6},
        {"mask": False, "positions": "range"},
        {"mask": False, "positions": "slice", "attention": "onnx"},
        {"positions": "sinusoid", "attention": "onnx"},
        {"mask": False, "attention": "onnx-with-past"},
        {"mask": False, "positions": "range", "attention": "multi-head"},
    ],
    ids=str,
)
def test_a_fixed_cache_gives_what_the_original_does(tmp_path, style):
    plan = assert_runs_as_the_original(tmp_path, causal_decoder(**style))
    assert list(plan.by_variant()) == ["prompt", "token"]
    assert plan.cache.adds_mask == (not style.get("mask", True))
    assert bool(plan.cache.positions) == (style.get("positions", "input") not in ("input", "alibi"))


@pytest.mark.parametrize(
    "attributes",
    [{"pairs": 16}, {"rotary_interleaved": 1, "local_window_size": 5}, {"softcap": 2.0, "scale": 0.5}],
    ids=str,
)
def test_grouped_query_attention_is_written_out_for_a_device_that_lacks_it(tmp_path, attributes):
    assert_runs_as_the_original(tmp_path, grouped_decoder(**attributes), devices=WITHOUT_GROUPED)


@pytest.mark.parametrize("mask", [None, [[1] * 4 + [0] * 2 + [1] * 2]])
def test_grouped_query_attention_stays_where_the_devices_take_it(tmp_path, mask):
    model = grouped_decoder(local_window_size=5)
    plan = assert_runs_as_the_original(tmp_path, model, (6, 1, 1) if mask else COUNTS, mask)
    assert GROUPED in plan.subgraphs[0].ops


@pytest.mark.parametrize("model", [grouped_decoder(), causal_decoder()], ids=["grouped", "plain"])
def test_padding_stays_within_a_table_of_positions_that_the_cache_fills(tmp_path, model):
    assert_runs_as_the_original(tmp_path, model, (POSITIONS - 2, 2), prompt_chunk=32)
    message = refusal(tmp_path / "bundle", model, "--cache", POSITIONS + 1)
    assert f"fails on token {POSITIONS + 1}" in message
    assert "smaller --cache" in message


def test_positions_that_count_the_masks_padding_are_refused_before_a_sequence_fails(tmp_path):
    counted = """counts = CumSum(attention_mask, one) indexes = Sub(counts, one) start = Unsqueeze(past, zeros)
        own = Slice(indexes, start, end_of_axis, ones) p = Gather(position_table, own)"""
    model = edited(causal_decoder(positions="range"), counted, end_of_axis=[999])
    assert "room for a --prompt-chunk" in refusal(tmp_path, model, "--cache", POSITIONS, "--prompt-chunk", 4)
    assert_runs_as_the_original(tmp_path, model, (POSITIONS - 6, 2))


@pytest.mark.parametrize("devices", [STATIC, WITHOUT_GROUPED], ids=["kept", "written out"])
def test_grouped_query_attention_is_verified_without_padding(tmp_path, devices):
    model = grouped_decoder()
    partita.partition(model, devices, cache=24, prompt_chunk=4, out=tmp_path / "bundle")
    assert partita.verify(tmp_path / "bundle", model).ok
    [(padded, _)] = decoder_steps(model, [3], [[0, 1, 1]])
    with pytest.raises(partita.PartitaError, match="Give inputs without padding"):
        partita.verify(tmp_path / "bundle", model, inputs=padded)


def test_verify_allows_for_float16_inside_a_decoder(tmp_path):
    narrowed = """old = Cast<to=10>("past_key_values.0.value") new_rows = Cast<to=10>(vh0)
        rows = Concat<axis=2>(old, new_rows) "present.0.value" = Cast<to=1>(rows)
        half = Cast<to=10>(weights0) product = MatMul(half, rows) heads0 = Cast<to=1>(product)"""
    model = edited(causal_decoder(), narrowed)
    partita.partition(model, STATIC, cache=24, prompt_chunk=4, out=tmp_path / "bundle")
    assert partita.verify(tmp_path / "bundle", model).ok


def test_a_scale_that_depends_on_the_chunk_is_warned_of(tmp_path):
    quantized = "q, scale, point = DynamicQuantizeLinear(sum1) h2 = DequantizeLinear(q, scale, point)"
    model = edited(causal_decoder(), quantized)
    [warning] = partita.partition(model, STATIC, cache=24, prompt_chunk=4).warnings
    assert 'Node "q" (DynamicQuantizeLinear) takes its scale from all the tokens' in warning


def test_a_size_that_the_cache_leaves_open_is_named(tmp_path):
    model = edited(causal_decoder(), "context = ReduceMean(memory, ones) h0 = Add(e, context)")
    model.graph.input.append(onnx.helper.make_tensor_value_info("memory", onnx.TensorProto.FLOAT, [1, "frames", 16]))
    plan = partita.partition(model, STATIC, cache=8, assume={"frames": 7})
    assert any("leaves some open. Add --shape memory=1x7x16" in each for each in plan.warnings)
    assert partita.partition(model, STATIC, cache=8, shape={"memory": [1, 7, 16]}).warnings == []


def test_a_batch_keeps_its_padding(tmp_path):
    mask = [[1] * 9, [0] * 3 + [1] * 6]
    assert_runs_as_the_original(tmp_path, causal_decoder(), (6, 1, 2), mask, dim={"batch": 2})


def test_grouped_query_attention_counts_positions_past_a_batchs_padding(tmp_path):
    mask = [[1] * 8, [1] * 4 + [0] * 2 + [1] * 2]
    assert_runs_as_the_original(tmp_path, grouped_decoder(), (6, 1, 1), mask, dim={"batch": 2})


def test_a_cache_may_be_cast_on_its_way_in_and_out(tmp_path):
    casts = """wide_past = Cast<to=11>("past_key_values.1.value") wide_rows = Cast<to=11>(vh1)
        whole = Concat<axis=2>(wide_past, wide_rows) "present.1.value" = Cast<to=1>(whole)"""
    assert_runs_as_the_original(tmp_path, edited(causal_decoder(), casts))


def test_a_model_of_one_token_has_one_variant(tmp_path):
    model = causal_decoder(mask=False, positions="sinusoid", is_causal=False)
    plan = assert_runs_as_the_original(tmp_path, model, (1, 1, 1, 1), dim={"length": 1})
    assert list(plan.by_variant()) == ["token"]


def test_the_pieces_take_a_fixed_cache_and_give_only_new_rows(tmp_path):
    plan = partita.partition(saved(causal_decoder(), tmp_path), STATIC, cache=40)
    for name, tokens in {"prompt": 32, "token": 1}.items():
        shapes = {each.name: each.shape for each in plan.by_variant()[name].tensors}
        assert shapes["past_key_values.0.key"] == [1, 2, 40, 8]
        assert shapes["present.0.key"] == [1, 2, tokens, 8]
        assert shapes["attention_mask"] == [1, 40 + tokens]


WINDOW = """whole = Concat<axis=2>("past_key_values.1.key", kh1) kt1 = Transpose<perm=[0, 1, 3, 2]>(whole)
    "present.1.key" = Slice(whole, first, end_of_axis, twos)"""
BY_LENGTH = "real_total = Cast<to=1>(total) scaled = Div(sum1, real_total) h2 = Tanh(scaled)"
TABLE = """end = Unsqueeze(total, zeros) row = Slice(biases, zeros, end)
    both = Add(bias, row) biased0 = Add(scores0, both)"""
SCALED = """q, scale, point = DynamicQuantizeLinear(e) back = DequantizeLinear(q, scale, point) h0 = Div(back, scale)"""
MERGED = """g (bool[1] use_cache, float[n] past) => (float[m] present) {
    present = If(use_cache) <then_branch = a () => (float[m] x) { x = Concat<axis=0>(past, past) },
                             else_branch = b () => (float[m] y) { y = Neg(past) }> }"""


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (causal_decoder(is_causal=False), (), ['node "heads0" (MatMul)', "No token may see a later one"]),
        (decoder(), (), ["(MatMul)", "fix that size at 1"]),
        (edited(causal_decoder(), "is_visible = And(is_allowed, is_allowed)"), (), ['"heads0"', "mask must hide"]),
        (
            edited(causal_decoder(), WINDOW, first=[-4], end_of_axis=[999], twos=[2]),
            (),
            ['node "present.1.key" (Slice) drops rows'],
        ),
        (edited(causal_decoder(), BY_LENGTH), (), ["(Shape) takes a number from the cache's length"]),
        (edited(causal_decoder(), "mean = ReduceMean(h2, ones)", ["mean"]), (), ['node "mean"', "padding would"]),
        (edited(causal_decoder(), "", ["weights0"]), (), ['node "weights0"']),
        (edited(causal_decoder(), TABLE, biases=floats(16)), (), ['node "both"', "add up to no more"]),
        (edited(causal_decoder(), SCALED), (), ['node "q"', "all the tokens of a run"]),
        (edited(causal_decoder(), "heads0 = Attention(qh0)"), (), ['node "heads0" (Attention) lacks an input']),
        (grouped_decoder(smooth_softmax=1), (), ['node "wide0"', 'the attribute "smooth_softmax"']),
        (model_from(MERGED), (), ["(If)", "--value use_cache=true"]),
        (recurrent(), (), ["no output is an input with new rows appended", "--state"]),
        (causal_decoder(), ("--dim", "past=8"), ["has a fixed length already"]),
        (causal_decoder(), ("--dim", "length=8"), ["--prompt-chunk"]),
        (causal_decoder(), ("--variant", "a:length=8"), ["Remove --variant"]),
        (causal_decoder(), ("--assume", "length=1"), ["--cache fixes", "from --assume"]),
        (causal_decoder(), ("--up-to", "past=8"), ["--cache fixes", "from --up-to"]),
        (causal_decoder(), ("--state", "position_ids"), ["each step gives its own"]),
        (causal_decoder(), ("--state", "present.0.key=past_key_values.0.value"), ['for "present.0.value"']),
        (edited(causal_decoder(is_causal=False), "h0 = Log(e)"), (), ["can't be checked", "only zeros or NaNs"]),
        (edited(causal_decoder(is_causal=False), "h0 = Mul(e, nothing)"), (), ["can't be checked"]),
    ],
)
def test_what_is_in_the_way_is_named(tmp_path, model, flags, words):
    message = refusal(tmp_path, model, "--cache", 16, "--prompt-chunk", 4, *flags)
    assert all(each in message for each in words), message


def test_a_cache_that_is_too_large_to_check_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**20))
    with pytest.raises(partita.PartitaError, match="1,024 tokens take 256"):
        partita.partition(saved(causal_decoder(), tmp_path), STATIC, cache=1024)


def test_a_prompt_chunk_needs_a_cache(tmp_path):
    assert "needs --cache" in refusal(tmp_path, causal_decoder(), "--prompt-chunk", 4)


def test_every_message_about_a_growing_cache_leads_to_the_option(tmp_path):
    model = causal_decoder()
    fixed = ("--state", "auto", "--dim", "batch=1")
    assert "give --cache N" in refusal(tmp_path, model, *fixed, "--dim", "past=8", "--dim", "length=1")
    assert "give --cache N" in refusal(tmp_path, model, *fixed, "--variant", "token:length=1")

    plan = partita.partition(saved(model, tmp_path), STATIC, out=tmp_path / "bundle")
    assert any("Add --cache 256" in each for each in plan.warnings)
    suggestions = partita.explain(tmp_path / "bundle").advice.suggestions
    (advice,) = (each for each in suggestions if each.kind == "static-shapes")
    assert (advice.flags, advice.add_options, advice.set_options) == (["--cache 256"], {}, {"cache": 256})


def test_a_part_is_not_told_to_add_the_option_that_it_is_refused(tmp_path):
    plan = partita.partition(saved(causal_decoder(), tmp_path), STATIC, start=["e"], out=tmp_path / "bundle")
    assert not [each for each in plan.warnings if "--cache" in each]
    assert "--cache" not in partita.explain(tmp_path / "bundle").text()
