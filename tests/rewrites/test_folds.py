import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.basics.errors import NoPlanError
from tests.support.onnx_models import floats, model_from
from tests.support.onnx_oracle import assert_same, run_whole
from tests.support.rewritten import only, rewritten


def folded(model, op, x):
    result = rewritten(model, only(op), {"x": x})
    assert result.ops == [op]
    assert_same(result.outputs, run_whole(model, {"x": x}))
    return result.rules


@pytest.mark.parametrize(
    ("call", "x", "w", "b"),
    [
        ("Conv<group=2>(x, w, b)", (2, 4, 5), (6, 2, 3), (6,)),
        ('Conv<auto_pad="SAME_LOWER">(x, w)', (2, 4, 5, 5), (6, 4, 2, 2), ()),
        ("ConvTranspose<group=2, strides=[2, 1]>(x, w, b)", (2, 4, 3, 3), (4, 3, 2, 2), (6,)),
        ("ConvTranspose(x, w)", (2, 6, 3), (6, 6, 2), ()),
        ("Gemm<alpha=0.5, beta=3.0>(x, w, b)", (2, 6), (6, 6), (2, 1)),
        ("Gemm<transB=1, beta=3.0>(x, w)", (2, 6), (6, 6), ()),
    ],
)
def test_a_batch_normalization_folds_into_the_weights(call, x, w, b):
    text = f"""g (float{list(x)} x) => (float[{",".join("?" * len(x))}] y) {{
        c = {call}  y = BatchNormalization<epsilon=0.1>(c, gamma, beta, mean, variance) }}"""
    statistics = {name: abs(floats(6, seed=n)) for n, name in enumerate(["gamma", "beta", "mean", "variance"])}
    model = model_from(text, 15, w=floats(*w), **({"b": floats(*b)} if b else {}), **statistics)
    assert folded(model, call.split("<")[0].split("(")[0], floats(*x)) == {"fold-batch-normalization"}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    own=st.sampled_from(
        ["pads=[1,0,2,1], dilations=[2,1]", *(f'auto_pad="{how}"' for how in ("SAME_UPPER", "SAME_LOWER", "VALID"))]
    ),
    pads=st.lists(st.integers(0, 3), min_size=4, max_size=4),
    strides=st.lists(st.integers(1, 3), min_size=2, max_size=2),
    axes=st.sampled_from([[2, 3], [-1, 2]]),
)
def test_a_pad_joins_the_convs_own_padding(own, pads, strides, axes):
    text = f"""g (float[n,2,7,6] x) => (float[n,3,?,?] y) {{
        p = Pad(x, pads, "", axes)  y = Conv<{own}, strides={strides}>(p, w) }}"""
    model = model_from(text, 18, pads=np.array(pads), axes=np.array(axes), w=floats(3, 2, 3, 4))
    assert folded(model, "Conv", floats(2, 2, 7, 6)) == {"fold-pad"}


@pytest.mark.parametrize(
    ("pad", "conv", "why"),
    [('Pad<mode="edge">', "Conv", "zero padding"), ("Pad", 'Conv<auto_pad="SAME_UPPER">', "fixed sizes")],
)
def test_a_pad_that_no_fixed_zeros_can_stand_for_stays(pad, conv, why):
    text = f"g (float[1,2,t] x) => (float[1,3,?] y) {{ p = {pad}(x, pads)  y = {conv}(p, w) }}"
    with pytest.raises(NoPlanError, match=why):
        rewritten(model_from(text, 18, pads=np.array([0, 0, 1, 0, 0, 1]), w=floats(3, 2, 3)), only("Conv"), {})
