"""The executor picks a variant by a feed's shapes, and state passes from one to the next."""

import pytest

import partita
from tests.support.onnx_models import CPU, floats, model_from, saved
from tests.support.onnx_oracle import assert_same, run_whole
from tests.support.variants import (
    LENGTHS,
    STEPS,
    VARIANTS,
    encoder,
    generated,
    generated_whole,
    static_decoder,
    static_npu,
)


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    model = saved(encoder(), folder)
    partita.partition(model, static_npu(except_ops=["Tanh"]), variant=VARIANTS, out=folder / "bundle.zip")
    return model, folder / "bundle.zip"


@pytest.fixture(scope="module")
def decoding(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    model = saved(static_decoder(), folder)
    devices = static_npu(except_ops=["Gather", "Sin"])
    plan = partita.partition(model, devices, variant=STEPS, state="auto", out=folder / "bundle")
    assert {each.device for each in plan.state} == {"npu"}
    return model, folder / "bundle"


@pytest.mark.slow
def test_a_stream_may_mix_the_variants(encoding, tmp_path):
    model, bundle = encoding
    feeds = [{"x": floats(length, 128)} for length in (*LENGTHS[::-1], *LENGTHS)]
    tables = []
    with partita.Executor.open(bundle, in_flight=4, trace=tmp_path / "trace.json", on_trace=tables.append) as executor:
        for feed, outputs in zip(feeds, executor.stream(feeds), strict=True):
            assert_same(outputs, run_whole(model, feed))
    assert tables[0].count("npu") == 4 * len(LENGTHS)
    assert_same(dict(partita.run(bundle, feeds[0])), run_whole(model, feeds[0]))


@pytest.mark.slow
def test_other_shapes_get_the_list_of_variants(encoding):
    with partita.Executor.open(encoding[1]) as executor:
        with pytest.raises(partita.PartitaError, match=r'No variant takes "x" \[3, 128\]') as caught:
            executor.run({"x": floats(3, 128)})
        assert all(f"t{length} (length={length}): [{length}, 128]" in caught.value.message for length in LENGTHS)
        with pytest.raises(partita.PartitaError, match="Missing input"):
            executor.run({})


def test_an_input_that_only_chooses_the_variant_is_still_needed(tmp_path):
    model = model_from("g (float[n] x, int64[1] k) => (int64[1] y) { size = Shape(x) y = Add(size, k) }")
    partita.partition(model, [CPU], variant=["two:n=2", "three:n=3"], out=tmp_path / "bundle")
    with partita.Executor.open(tmp_path / "bundle") as executor:
        assert executor.run({"x": floats(3), "k": [0]})["y"] == [3]
        with pytest.raises(partita.PartitaError, match='Missing input: "x"'):
            executor.run({"k": [0]})


def test_a_static_decoder_generates_through_a_prompt_variant_and_a_token_variant(decoding):
    model, bundle = decoding
    with partita.Executor.open(bundle) as executor, executor.sequence() as sequence:
        assert_same(generated(sequence.run), generated_whole(model))


def test_verify_runs_a_decoders_variants(decoding):
    result = partita.verify(decoding[1], decoding[0])
    assert (result.ok, list(result.variants)) == (True, list(STEPS))


@pytest.mark.slow
def test_bench_measures_the_named_variant(encoding):
    assert partita.bench(encoding[1], encoding[0], variant="t8", seconds=0.05).inputs == {"x": "float32 [8, 128]"}
