"""Input sizes that follow from others: by the arithmetic in their names, or by the graph."""

import numpy as np
import pytest

import partita
from partita import PartitaError
from tests.support.onnx_models import CPU, model_from


def named(*names):
    """A model with one input for each dimension name."""
    inputs = [f"x{position}" for position in range(len(names))]
    model = model_from(f"g ({', '.join(f'float[1,1] {name}' for name in inputs)}) => (y) {{ y = Neg(x0) }}")
    for value, name in zip(model.graph.input, names, strict=True):
        value.type.tensor_type.shape.dim[1].dim_param = name
    return model


def input_of(plan, name):
    return next(each for each in plan.tensors if (each.role, each.name) == ("input", name))


@pytest.mark.parametrize(
    ("name", "size", "is_limited"),
    [
        ("2*s0", 8, True),
        ("32 - s0", 28, False),
        ("s0 - 1", 3, True),
        ("(s0//2)", 2, True),
        ("s0 + 1", 5, True),
        ("s0**2", 16, True),
        ("s0 x 3", 12, True),
        ("floor(s0/3 - 1/3) + 1", 2, False),
        ("Max(1, ((s0 - 1)//2)) + 1", 2, True),
        ("Mod(s0, 3)", 1, False),
    ],
)
@pytest.mark.parametrize("others", [("s0",), ()])
def test_a_name_that_is_arithmetic_follows_its_variables(name, size, is_limited, others):
    model = named(name, *others)
    assert input_of(partita.partition(model, [CPU], dim={"s0": 4}), "x0").shape == [1, size]
    plan = partita.partition(model, [CPU], up_to={"s0": 4})
    assert (input_of(plan, "x0").shape, plan.assumptions.dimensions[name]) == ([1, name], size)
    assert plan.up_to.get(name) == (size if is_limited else None)


@pytest.mark.parametrize(
    "name",
    [
        "s0**s0**s0**s0",
        "9**9**9**9 + s0",
        "((((s0**8)**8)**8)**8)**8",
        "s0 // 0",
        "s0 / 3",
        "max() + s0",
        "exit(s0)",
        "s0.real",
        "1if s0 else 2",
        "s0 + 1.5",
        "s0-tokens",
        "(" * 5000 + "s0" + ")" * 5000,
        "-" * 100_000 + "s0",
        "s0 +\0",
    ],
    ids=lambda name: repr(name[:20]),
)
def test_a_name_that_is_no_safe_arithmetic_is_a_size_of_its_own(name):
    plan = partita.partition(named(name, "s0"), [CPU], dim={"s0": 4})
    assert (input_of(plan, "x0").shape, plan.assumptions.dimensions) == ([1, name], {name: 128})


def test_sizes_that_make_another_negative_are_refused():
    with pytest.raises(PartitaError, match='"32 - s0" -8'):
        partita.partition(named("32 - s0", "s0"), [CPU], dim={"s0": 40})


KEYS = "keys = Concat<axis=1>(cache, x)"
MASKED = {
    "added": f"{KEYS}  y = Mul(keys, mask)",
    "reshaped": f"""{KEYS}  n = Shape<start=1>(keys)  s = Concat<axis=0>(one, one, n)  r = Reshape(keys, s)
        wide = Unsqueeze(mask, one)  y = Add(wide, r)""",
    "multiplied": f"{KEYS}  t = Transpose(mask)  y = MatMul(keys, t)",
}


def masked(nodes, new, past, total):
    return model_from(
        f"g (float[1,{total}] mask, float[1,{new}] x, float[1,{past}] cache) => (y) {{ {nodes} }}", one=[1], zero=[0]
    )


@pytest.mark.parametrize("nodes", MASKED.values(), ids=MASKED)
@pytest.mark.parametrize(
    ("new", "past", "total"),
    [("seq_len", "past_seq_len", "total_seq_len"), ("a", "b", "c"), ("a", "past", '"past + 1"'), ("a", "b", "?")],
)
def test_a_mask_is_as_long_as_the_past_and_the_new_tokens_whatever_the_names(nodes, new, past, total):
    model, label = masked(nodes, new, past, total), total.strip('"').replace("?", "mask[1]")
    plan = partita.partition(model, [CPU], assume={new: 1, past: 32}, up_to={new: 8, past: 64})
    assert (plan.assumptions.dimensions[label], plan.up_to[label]) == (33, 72)
    assert partita.partition(model, [CPU], dim={new: 2, past: 32}).assumptions.dimensions[label] == 34
    assert partita.partition(model, [CPU]).assumptions.dimensions[label] == 256


@pytest.mark.parametrize(
    "reading",
    [
        "part = Slice(mask, zero, n, one)",
        "flat = Squeeze(mask, zero)  i = ConstantOfShape<value=int64[1] {0}>(n)  part = Gather(flat, i)",
    ],
)
def test_a_mask_that_is_cut_to_the_keys_is_priced_at_their_length_and_may_be_longer(reading):
    nodes = f"{KEYS}  n = Shape<start=1>(keys)  {reading}  y = Mul(keys, part)"
    plan = partita.partition(masked(nodes, "a", "b", "c"), [CPU], up_to={"a": 1, "b": 32})
    assert (plan.assumptions.dimensions["c"], plan.up_to) == (33, {"a": 1, "b": 32})
    for total in ("total", "past + 1"):
        plan = partita.partition(masked(nodes, "a", "past", f'"{total}"'), [CPU], up_to={"a": 4, "past": 32})
        assert (plan.assumptions.dimensions[total], plan.up_to[total]) == (36, 36)


@pytest.mark.parametrize(
    ("options", "batch"), [({}, 1), ({"assume": {"batch_size": 3}}, 3), ({"dim": {"batch_size": 2}}, 2)]
)
def test_a_cache_with_a_row_for_each_head_has_its_size(options, batch):
    text = """g (float[batch_size,1,128] x, float["batch_size x num_heads",past,8] cache) => (present) {
        key = Reshape(x, heads)  present = Concat<axis=1>(cache, key) }"""
    plan = partita.partition(model_from(text, heads=np.array([-1, 1, 8])), [CPU], **options)
    assert input_of(plan, "cache").bytes == 4 * batch * 16 * 128 * 8


def test_a_size_follows_one_that_it_must_equal():
    model = model_from("g (float[1,n] a, float[1,m] b) => (y) { y = Concat<axis=0>(a, b) }")
    assert partita.partition(model, [CPU], up_to={"m": 20}).up_to == {"m": 20, "n": 20}
