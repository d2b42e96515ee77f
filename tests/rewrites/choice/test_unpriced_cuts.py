"""Rewrites that save subgraphs, on a device whose cuts have no price."""

import pytest

import partita
from tests.support.onnx_models import floats, model_from, npu

OPS = ("MatMul", "ReduceMean", "Sub", "Mul", "Add", "Sqrt", "Div")


def subgraphs(rows=8, **fields):
    """Each norm is slower in parts on this device than whole on the CPU."""
    blocks = " ".join(f"m{n} = MatMul(h{n}, w) h{n + 1} = LayerNormalization(m{n}, gain)" for n in range(3))
    text = f"g (float[{rows}, 64] h0) => (float[{rows}, 64] h3) {{ {blocks} }}"
    model = model_from(text, w=floats(64, 64), gain=floats(64))
    return len(partita.partition(model, npu(*OPS, memory_gb_per_s=5, **fields), rewrite=True).subgraphs)


def test_a_slower_rewrite_that_saves_subgraphs_is_kept():
    assert subgraphs() == 1


@pytest.mark.parametrize("case", [{"launch_ms": 0}, {"rows": 16384}], ids=["free", "far slower"])
def test_it_is_not_kept_where_cuts_cost_less(case):
    assert subgraphs(**case) == 6
