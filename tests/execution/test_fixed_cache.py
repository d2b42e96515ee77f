"""A bundle with a fixed cache takes and gives what the original decoder does."""

import json
import shutil
import threading
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from partita import Executor, PartitaError
from partita.analysis.summary import summary
from partita.execution.loaded_piece import LoadedPiece
from tests.support import command
from tests.support.causal_decoders import HEAD_SIZE, HEADS, PARTS, WORDS, causal_decoder, decoder_steps
from tests.support.onnx_models import CPU, saved

LENGTH, CHUNK = 16, 4
NPU = {"name": "npu", "ops": "*", "except_ops": ["Tanh"], "static_shapes_only": True, "link": {"gb_per_s": 1}}
# Each model, with its batch.
KINDS = {
    "fed": (causal_decoder(window=7), 2),
    "derived": (causal_decoder(mask=False, positions="range"), 1),
}
CACHE_BYTES = len(PARTS) * HEADS * LENGTH * HEAD_SIZE * 4


@pytest.fixture(scope="module")
def bundle_of(tmp_path_factory):
    @cache
    def bundle(kind):
        folder, (model, batch) = tmp_path_factory.mktemp(kind), KINDS[kind]
        options = {"cache": LENGTH, "prompt_chunk": CHUNK, "dim": {"batch": batch}}
        partita.partition(saved(model, folder, "model.onnx"), [NPU, CPU], out=folder / "bundle", **options)
        return folder / "bundle"

    return bundle


@pytest.fixture(scope="module")
def executors(bundle_of):
    with Executor.open(bundle_of("fed")) as fed, Executor.open(bundle_of("derived")) as derived:
        yield {"fed": fed, "derived": derived}


def steps_of(kind, *counts):
    model, batch = KINDS[kind]
    return list(decoder_steps(model, counts, np.ones((batch, sum(counts)), np.int64)))


def state_after(outputs):
    return {f"past_key_values.{part}": outputs[f"present.{part}"] for part in PARTS}


def assert_close(got, wanted):
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        np.testing.assert_allclose(got[name], value, atol=1e-4, strict=True, err_msg=name)


def assert_runs(sequence, steps):
    for feed, outputs in steps:
        assert_close(sequence.run(feed), {"logits": outputs["logits"]})


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(list(KINDS)), st.sets(st.integers(1, LENGTH), min_size=1), st.integers(0, 2**16))
def test_any_split_into_steps_gives_the_originals_logits(executors, kind, ends, seed):
    (model, batch), random = KINDS[kind], np.random.default_rng(seed)
    mask = np.ones((batch, max(ends)), np.int64)
    if kind == "fed":
        mask[random.random(mask.shape) < 0.25] = 0
        mask[0, : random.integers(6)] = 0
    counts = [end - start for start, end in pairwise([0, *sorted(ends)])]
    sequence = executors[kind].sequence()
    for (feed, wanted), end, count in zip(decoder_steps(model, counts, mask), sorted(ends), counts, strict=True):
        logits, is_real = sequence.run(feed)["logits"], mask[:, end - count : end] == 1
        assert logits.shape == (batch, count, WORDS)
        np.testing.assert_allclose(logits[is_real], wanted["logits"][is_real], atol=1e-4)
        if random.random() < 0.3:
            sequence = executors[kind].sequence(sequence.state)


@pytest.mark.parametrize("kind", KINDS)
def test_state_first_values_and_requests_have_the_originals_form(executors, kind):
    executor, (first, second) = executors[kind], steps_of(kind, 6, 5)
    assert executor.inputs == [each.name for each in KINDS[kind][0].graph.input]
    with executor.sequence() as sequence:
        sequence.run(first[0])
        assert_close(sequence.state, state_after(first[1]))
    whole_feed = second[0] | state_after(first[1])
    assert_runs(executor.sequence(), [(whole_feed, second[1])])
    for outputs in executor.run(whole_feed), *executor.stream([whole_feed] * 2):
        assert_close(outputs, second[1])


def test_a_step_past_the_cache_is_refused_and_the_last_row_is_usable(executors):
    sequence = executors["fed"].sequence()
    first, too_many = steps_of("fed", LENGTH - 2, 3)
    assert_runs(sequence, [first])
    with pytest.raises(PartitaError, match=r"room for 16 tokens and holds 14, so 3 more don't fit.*--cache"):
        sequence.run(too_many[0])
    sequence.run({name: value[:, :-1] for name, value in too_many[0].items()})
    assert_close(sequence.state, {name: value[:, :, :-1] for name, value in state_after(too_many[1]).items()})


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [
        ("attention_mask", 2, "Give it 3 columns"),
        ("position_ids", 1, 'for 3 tokens, and "position_ids" for 1'),
        ("input_ids position_ids", 0, "is empty"),
    ],
)
def test_inputs_for_other_tokens_are_named(executors, name, size, words):
    ((feed, _),) = steps_of("fed", 3)
    with pytest.raises(PartitaError, match=words):
        executors["fed"].sequence().run(feed | {each: feed[each][:, :size] for each in name.split()})


def test_first_values_must_be_for_the_same_tokens(executors):
    first, second = steps_of("fed", 2, 1)
    with pytest.raises(PartitaError, match="for the same tokens"):
        executors["fed"].sequence({"past_key_values.0.key": first[1]["present.0.key"]}).run(second[0])


def test_a_step_that_fails_in_a_later_chunk_changes_nothing(executors):
    first, long, last = steps_of("fed", 3, 2 * CHUNK + 1, 1)
    sequence = executors["fed"].sequence()
    assert_runs(sequence, [first])
    unknown_word = long[0]["input_ids"].copy()
    unknown_word[:, -1] = WORDS
    with pytest.raises(PartitaError, match="failed"):
        sequence.run(long[0] | {"input_ids": unknown_word})
    assert_close(sequence.state, state_after(first[1]))
    assert_runs(sequence, [long, last])


def test_a_cancelled_step_leaves_no_trace_even_of_nan(executors, bundle_of, monkeypatch):
    first, long = steps_of("fed", 3, 2 * CHUNK + 1)
    sequence, cancel, run, ran = executors["fed"].sequence(), threading.Event(), LoadedPiece.run, []
    assert_runs(sequence, [first])
    pieces_of_a_chunk = len(partita.load_plan(bundle_of("fed")).subgraphs)

    def spoiled(piece, *arguments):
        ran.append(piece)
        if len(ran) == 2 * pieces_of_a_chunk:
            cancel.set()
        return [each * np.nan if each.dtype.kind == "f" else each for each in run(piece, *arguments)]

    with monkeypatch.context() as patch:
        patch.setattr(LoadedPiece, "run", spoiled)
        with pytest.raises(PartitaError, match="cancelled"):
            sequence.run(long[0], cancel=cancel)
    assert len(ran) == 2 * pieces_of_a_chunk
    assert_runs(sequence, [long])


def test_the_plan_prices_the_cache_in_and_only_the_new_rows_out(bundle_of):
    token = partita.load_plan(bundle_of("derived")).by_variant()["token"]
    npu, cpu = token.instances
    assert {each.device for each in token.state} == {None}
    assert CACHE_BYTES < npu.moved_bytes < 1.5 * CACHE_BYTES
    assert cpu.state_bytes == CACHE_BYTES + CACHE_BYTES // LENGTH
    assert "4.0 KiB of state crosses to npu, and 256 B comes back" in summary(token)


def test_each_open_sequence_holds_its_whole_cache_against_the_hosts_limit(tmp_path):
    model, options = KINDS["derived"][0], {"cache": LENGTH, "prompt_chunk": 1}
    peak = partita.partition(model, [CPU], **options).instances[0].peak_bytes
    partita.partition(model, [CPU | {"max_memory_bytes": peak}], out=tmp_path / "bundle", **options)
    steps = steps_of("derived", 2)
    with Executor.open(tmp_path / "bundle") as executor, executor.sequence() as first:
        assert_runs(first, steps)
        with pytest.raises(PartitaError, match=f"other sequences hold {CACHE_BYTES:,}"):
            assert_runs(executor.sequence(), steps)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_run_verify_and_bench_take_the_original_and_its_inputs(bundle_of, kind):
    bundle, (first, second) = bundle_of(kind), steps_of(kind, 6, 3)
    model, feed = bundle.with_name("model.onnx"), second[0] | state_after(first[1])
    assert_close(partita.run(bundle, feed), second[1])
    for result in partita.verify(bundle, model), partita.verify(bundle, model, first[0]):
        assert result.ok, result.text()
        assert all("over 3 steps" in result.variants[name].text() for name in ("prompt", "token"))
    timed = partita.bench(bundle, model, variant="token", seconds=0.01)
    assert f"{HEADS}, {LENGTH - 1}, {HEAD_SIZE}]" in timed.inputs["past_key_values.0.key"]
    assert partita.bench(bundle, model, feed, seconds=0.01).latency.predicted_ms > timed.latency.predicted_ms
    with pytest.raises(PartitaError, match="up to 1 token"):
        partita.bench(bundle, model, feed, variant="token")


def test_verify_fails_a_bundle_of_another_decoder(bundle_of, tmp_path):
    result = partita.verify(bundle_of("fed"), saved(causal_decoder(window=6), tmp_path))
    assert not any(each.ok for each in result.variants.values())
    assert "without --cache" in result.text()


@pytest.mark.parametrize(
    "change",
    [{"length": 9}, {"mask": "other"}, {"dimension": "other"}, {"token_axes": {"input_ids": 2}}, {"token_axes": {}}],
    ids=str,
)
def test_a_cache_that_doesnt_fit_its_plan_is_refused(bundle_of, tmp_path, change):
    file = shutil.copytree(bundle_of("fed"), tmp_path / "bundle") / "plan.json"
    plan = json.loads(file.read_text())
    file.write_text(json.dumps(plan | {"cache": plan["cache"] | change}))
    with pytest.raises(PartitaError, match="damaged: its cache"):
        Executor.open(file.parent)


@pytest.mark.slow
def test_a_profile_with_the_cache_prices_every_node_of_both_variants(tmp_path):
    model, table, flags = saved(KINDS["fed"][0], tmp_path), tmp_path / "costs.json", ["--cache", LENGTH]
    devices = command.write_json(tmp_path / "devices.json", {"devices": [CPU]})
    outcome = command.partita("profile", model, "--devices", devices, "--seconds", 0.01, "--out", table, *flags)
    assert outcome.status == 0, outcome.err
    plan = command.partition(model, devices, tmp_path / "bundle", "--costs", table, *flags)
    assert [list(each["priced_by"]["cpu"]) for each in plan["variants"]] == [["costs"], ["costs"]]
