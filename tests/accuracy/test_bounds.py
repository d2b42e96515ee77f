"""The interval analysis against onnxruntime: every tensor lies within the bounds that are claimed for it."""

import numpy as np

from tests.support.differential.cases import check_bounds
from tests.support.onnx_models import model_from

STEPS = [
    *(f"{{y}} = {op}({{a}}, {{b}})" for op in ("Add", "Sub", "Mul", "Min", "Max")),
    *(f"{{y}} = Bitwise{op}({{a}}, {{b}})" for op in ("And", "Or", "Xor")),
    *(f"{{y}} = {op}({{a}})" for op in ("Abs", "Neg", "Sign", "BitwiseNot")),
    *(f"{{y}} = {op}({{a}}, divisor)" for op in ("Div", "Mod", "Mod<fmod = 1>")),
    *(f"{{y}}_ = Reduce{op}({{a}}) {{y}} = Expand({{y}}_, four)" for op in ("Sum", "Prod", "Max")),
    "{y}_ = ArgMax({a}) {y} = Expand({y}_, four)",
    *(f"{{y}}_ = Cast<to = {to}>({{a}}) {{y}} = Cast<to = 7>({{y}}_)" for to in (1, 2, 6, 9)),
    "{y} = Add({a}, number)",
    "{y} = Sub(number, {a})",
    "{y} = Mul({a}, number)",
    "{y} = Pow({a}, two)",
    "{y} = Clip({a}, low, high)",
    "{y} = CumSum({a}, zero)",
    "{y} = Gather(table, {a})",
    '{y} = ScatterElements<reduction = "add">({a}, places, {b})',
    "{y}_ = Less({a}, {b}) {y} = Where({y}_, {a}, {b})",
    "{y}_ = Concat<axis = 0>({a}, {b}) {y} = Gather({y}_, places)",
    "{y}_ = Pad({a}, pads, number) {y} = Gather({y}_, places)",
    "{y}_ = MatMul({a}, {b}) {y} = Expand({y}_, four)",
    "{y}_ = Size(x) {y} = Mul({a}, {y}_)",
    "{y}, {y}_ = TopK({a}, four)",
    '{y} = Loop(two, "", {a}) <body = {y}b (int64 {y}i, bool {y}c, int64[4] {y}s) => (bool {y}d, int64[4] {y}t) {{'
    " {y}d = Identity({y}c) {y}t = Add({y}s, {b}) }}>",
]


def drawn_arithmetic(random):
    """A model of integer arithmetic on a mask, an int8 tensor and unknown numbers, and feeds of extreme values."""

    def number():
        return int(random.choice([-1, 1]) * random.integers(1, 2 ** random.choice([2, 8, 20, 31, 40]), endpoint=True))

    names, lines = ["mask", "small", "any"], ["small = Cast<to = 7>(bytes)"]
    for position in range(8):
        a, b = random.choice(names, 2)
        lines.append(random.choice(STEPS).format(y=f"t{position}", a=a, b=b))
        names.append(f"t{position}")
    low, high = sorted([number(), number()])
    weights = {"number": number(), "divisor": number() * 2, "low": low, "high": high, "zero": 0, "two": 2, "four": [4]}
    weights |= {"places": [0, 0, 3, 0], "pads": [1, 0], "table": [number() for _ in range(200)]}
    inputs = "int64[4] mask, int8[4] bytes, int64[4] any, float[n] x"
    model = model_from(f"g ({inputs}) => ({', '.join(names[3:])}) {{ {' '.join(lines)} }}", **weights)
    feeds = [
        {
            "mask": random.choice([0, 1, 1], 4),
            "bytes": random.choice([-128, -1, 0, 127, 127], 4).astype(np.int8),
            "any": random.choice([number(), number(), -200, 199, 0], 4) if turn % 2 else random.integers(-3, 4, 4),
            "x": np.zeros(random.integers(1, 1000), np.float32),
        }
        for turn in range(6)
    ]
    return model, feeds


def test_integers_that_are_said_to_fit_do_fit():
    checked = sum(check_bounds(*drawn_arithmetic(np.random.default_rng(seed))) for seed in range(100))
    assert checked > 1000
