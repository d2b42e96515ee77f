"""What `--rewrite` makes of a model that overflows float16, from the request to the bundle."""

import numpy as np
import onnx
import pytest

import partita
from partita.accuracy.emulation.narrowing import narrowed_model
from tests.support.onnx_models import CPU, floats, model_from, saved
from tests.support.onnx_oracle import run_bundle, run_whole

DEVICES = [{"name": "npu", "ops": "*", "except_ops": ["RMSNormalization"], "computes_in": ["float16"]}, CPU]
WIDTH = 128


def two_blocks(folder):
    """A stream of over 1e5, which a written-out norm reads and then a fused one. The cache holds normalized values."""
    text = f"""g (float[n, {WIDTH}] x, float[2, {WIDTH}] past) => (float[n, {WIDTH}] y, float[2, {WIDTH}] present) {{
        [first] s = MatMul(x, w1)
        [square] q = Pow(s, two)
        [mean] v = ReduceMean(q, last)
        [guard] e = Add(v, epsilon)
        [root] d = Sqrt(e)
        [divide] h = Div(s, d)
        [pool] p = ReduceMean(h, rows)
        [cache] present = Add(past, p)
        [second] b = MatMul(h, w2)
        [sum] t = Add(s, b)
        [norm] y = RMSNormalization(t, gain)
    }}"""
    weights = {f"w{n}": floats(WIDTH, WIDTH, seed=n) * 5000 for n in (1, 2)}
    settings = {"two": np.float32(2), "last": [-1], "rows": [0], "epsilon": np.float32(1e-6), "gain": floats(WIDTH)}
    return saved(model_from(text, 23, 11, **weights, **settings), folder)


def feed_of(rows, size=1.0):
    return {"x": floats(rows, WIDTH, seed=7) * np.float32(size), "past": floats(2, WIDTH)}


def sqnr_db(got, want):
    return 10 * np.log10(np.square(want, dtype=float).sum() / np.square(got - want, dtype=float).sum())


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rescaled")
    model, bundle = two_blocks(folder), folder / "bundle"
    return model, bundle, partita.partition(model, DEVICES, dim={"n": 4}, rewrite=True, out=bundle)


@pytest.mark.parametrize("size", [0.3, 1, 30])
def test_one_piece_is_right_in_float16_on_inputs_that_planning_did_not_see(planned, size):
    model, bundle, plan = planned
    [subgraph] = plan.subgraphs
    assert subgraph.device == "npu"
    feed = feed_of(4, size)
    got = run_whole(narrowed_model(onnx.load(bundle / subgraph.file), ["float16"]), feed)
    for name, want in run_whole(model, feed).items():
        assert sqnr_db(got[name], want) > 40


def test_the_plan_lists_the_users_nodes_and_verify_passes(planned):
    model, bundle, plan = planned
    rules = {name: each.rule for each in partita.load_plan(bundle).rewrites for name in each.nodes}
    assert rules["first"] == rules["guard"] == "rescale"
    assert rules["norm"] == "rescale+rmsnorm-by-means"
    assert {name for each in plan.rewrites for name in each.new_nodes} <= set(plan.subgraphs[0].nodes)
    assert {node.name for node in partita.explain(bundle).nodes} == {node.name for node in onnx.load(model).graph.node}
    assert partita.verify(bundle, model=model).passed


def test_pins_hold_by_name_and_by_operator(tmp_path):
    model, bundle, feed = two_blocks(tmp_path), tmp_path / "bundle", feed_of(4)
    plan = partita.partition(model, DEVICES, dim={"n": 4}, rewrite=True, pin=["first=cpu", "Pow=npu"], out=bundle)
    devices = {name: subgraph.device for subgraph in plan.subgraphs for name in subgraph.nodes}
    assert (devices["first"], devices["square"]) == ("cpu", "npu")
    np.testing.assert_allclose(run_bundle(bundle, feed)["y"], run_whole(model, feed)["y"], 1e-4, 1e-5)


def test_variants_get_the_same_factors(tmp_path):
    bundle, variants = tmp_path / "bundle", {"one": {"n": 1}, "many": {"n": 16}}
    plan = partita.partition(two_blocks(tmp_path), DEVICES, variant=variants, rewrite=True, out=bundle)
    pieces = [onnx.load(bundle / subgraph.file) for each in plan.by_variant().values() for subgraph in each.subgraphs]
    one, many = ({name for node in piece.graph.node for name in node.input if "rescaled" in name} for piece in pieces)
    assert one == many != set()
