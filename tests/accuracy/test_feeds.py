"""The feeds on which accuracy is measured."""

import numpy as np
import pytest

from partita import PartitaError
from partita.accuracy.feeds import feeds_for
from partita.api.keywords import request_of
from partita.planning.variants.variant import Variant
from partita.runtime.reference import ReferenceModel
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session
from tests.support.onnx_models import CPU, floats, model_from


def feeds_of(model, **keywords):
    """The `Feeds`, each variant's samples, and how often the model ran."""
    with request_of(model, [CPU], keywords) as request:
        read, whole = request.read(), ReferenceModel(lambda: open_session(request.model, Runtime()))
        sizes = request.options["variant"]
        variants = [Variant(read.with_dims(dims), name, dims) for name, dims in sizes.items()] or [Variant(read)]
        feeds, runs = feeds_for(variants, request.options), []

        def run(feed):
            runs.append(feed)
            return whole.run(feed)

        return feeds, [list(feeds.of_variant(index, run)) for index in range(len(variants))], len(runs)


def encoder():
    text = """g (int64[batch, length] ids, float[batch, length, 1] mask, float speed) => (float[batch, length, 4] y) {
        rows = Gather(table, ids) masked = Mul(rows, mask) y = Div(masked, speed) }"""
    return model_from(text, table=floats(5000, 4))


def test_made_up_feeds_are_few_and_like_real_ones():
    feeds, [samples], runs = feeds_of(encoder())
    assert (feeds.count, feeds.warnings, len(samples), runs) == (0, [], 3, 3)
    assert [each.feed["ids"].max() for each in samples[:2]] == [4999, 4999]
    assert sorted(samples[2].feed["ids"].flat) == [0, 1, 2, 3, 4, 23, 141, 840]
    assert all(0.5 < each.feed["speed"] < 1.5 for each in samples)
    assert samples[0].feed["ids"].shape != samples[1].feed["ids"].shape


def test_made_up_feeds_have_padding_the_assumed_sizes_and_the_fixed_values():
    text = "g (float[b, n] x, float[b, n] mask, float gain) => (float[b, n] y) { a = Mul(x, mask) y = Mul(a, gain) }"
    _, [samples], _ = feeds_of(model_from(text), assume={"b": 2, "n": 20}, value={"gain": 3})
    assert [(each.feed["x"].shape, each.feed["gain"]) for each in samples] == [((2, 20), 3)] * 2
    assert [each.feed["mask"].all() for each in samples] == [True, False]


def test_a_variant_gets_the_samples_that_fit_it_or_else_made_up_ones():
    sample = {"ids": np.array([[1, 2, 3]]), "mask": np.ones((1, 3, 1), np.float32)}
    sizes = {"long": {"length": 6}, "short": {"length": 3}}
    feeds, (long, short), _ = feeds_of(encoder(), variant=sizes, value={"speed": 2}, samples=[sample])
    assert [(each.is_given, each.feed["ids"].shape[1]) for each in long] == [(False, 6)] * 3
    assert [(each.is_given, each.feed["ids"].tolist(), each.feed["speed"]) for each in short] == [
        (True, [[1, 2, 3]], 2)
    ]
    assert ['"long"' in each and '"short"' not in each for each in feeds.warnings] == [True]


def test_a_sample_may_leave_out_state_and_starts_a_sequence():
    model = model_from("g (float[4] x, float[4] h) => (float[4] y, float[4] out) { out = Add(x, h) y = Neg(out) }")
    x = floats(4)
    feeds, [samples], runs = feeds_of(model, state={"out": "h"}, samples=[{"x": x}, {"x": x, "h": -x}])
    assert ([each.step for each in samples], runs) == ([0, 1, 2, 3], 4)
    np.testing.assert_allclose([each.wanted["y"] for each in samples], [0 * x, -x, -2 * x, -3 * x])
    own = [feeds.with_own_state(0, each, {"out": 5 * x})["h"] for each in samples]
    np.testing.assert_allclose(own, [-x, 0 * x, 5 * x, 5 * x])


def test_a_sample_on_which_the_model_fails_is_named():
    sample = {"ids": np.array([[7000]]), "mask": np.ones((1, 1, 1), np.float32), "speed": 1.0}
    with pytest.raises(PartitaError, match=r'"number 1".*fails on these inputs'):
        feeds_of(encoder(), samples=[sample])


def test_a_model_that_runs_on_no_made_up_input_asks_for_samples():
    model = model_from("g (float[n] x) => (float[7, 11] y) { y = Reshape(x, to) }", to=np.array([7, 11]))
    with pytest.raises(PartitaError, match=r"(?s)fails on made-up inputs.*--samples.*--min-sqnr-db none"):
        feeds_of(model)
    assert len(feeds_of(model, samples={"x": floats(77)})[1][0]) == 1
