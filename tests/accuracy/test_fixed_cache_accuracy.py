"""A decoder with a fixed cache is measured on feeds of the original, over several steps, and without its padding."""

import numpy as np
import pytest

import partita
from partita.accuracy.emulation.emulator import Emulator
from partita.accuracy.feeds import feeds_for
from partita.api.cache_variants import cache_variants
from partita.api.keywords import request_of
from partita.basics.progress import no_progress
from tests.support.causal_decoders import causal_decoder, decoder_steps
from tests.support.onnx_models import CPU, saved

HALF = [{"name": "npu", "ops": "*", "static_shapes_only": True, "computes_in": ["float16"]}, CPU]
MODEL = causal_decoder(mask=False, positions="range")


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """The feeds for a sample of six tokens in chunks of four, each variant's steps, and the original's logits."""
    ((feed, wanted),) = decoder_steps(MODEL, [6])
    with request_of(saved(MODEL, tmp_path_factory.mktemp("decoder")), [CPU], {"samples": [feed]}) as request:
        variants = cache_variants(request.read(), 16, 4, request.devices, None, no_progress)
        feeds = feeds_for(variants, request.options)
        steps = [list(feeds.of_variant(index, Emulator(each.model).run)) for index, each in enumerate(variants)]
    return feeds, steps, wanted["logits"]


def test_one_sample_of_the_original_serves_both_variants(measured):
    _, (chunks, tokens), logits = measured
    assert [[each.step for each in steps] for steps in (chunks, tokens)] == [[1, 2], [1, 2, 3, 1]]
    np.testing.assert_allclose(np.hstack([each.wanted["logits"] for each in chunks]), logits, atol=1e-4)
    np.testing.assert_allclose(np.hstack([each.wanted["logits"] for each in tokens[:3]]), logits[:, 3:], atol=1e-4)


def test_the_token_that_fills_the_cache_is_measured_too(measured):
    _, (_, (*_, last)), _ = measured
    assert last.feed["position_ids"].tolist() == [[15]]
    assert last.feed["attention_mask"].tolist() == [[0] + [1] * 16]


def test_padding_does_not_count(measured):
    feeds, ((_, last), _), _ = measured
    padded = {
        name: np.concatenate([value, np.full_like(value, np.nan)], value.ndim - 2)
        for name, value in last.wanted.items()
    }
    assert min(feeds.scores(padded, last).values()) == np.inf
    assert feeds.scores(padded | {"logits": padded["logits"] * 1.1}, last)["logits"] == pytest.approx(20, abs=0.01)


def test_a_step_goes_on_from_the_rows_that_the_device_made(measured):
    feeds, (_, (first, second, *_)), _ = measured
    own = {name: value + 1 for name, value in (first.feed | first.wanted).items()}
    name = "past_key_values.1.value"
    np.testing.assert_array_equal(feeds.with_own_state(1, second, own)[name], second.feed[name] + 1)


def test_the_plan_states_the_accuracy_that_a_sequence_has(tmp_path):
    plan = partita.partition(saved(MODEL, tmp_path), HALF, cache=16, prompt_chunk=4)
    assert {each.device for each in plan.subgraphs} == {"npu"}
    assert 30 < plan.accuracy.sqnr_db["logits"] < 80


def test_a_sample_that_the_cache_has_no_room_for_is_refused(tmp_path):
    ((feed, _),) = decoder_steps(MODEL, [6])
    with pytest.raises(partita.PartitaError, match="room for 4 tokens"):
        partita.partition(saved(MODEL, tmp_path), HALF, cache=4, samples=[feed])
