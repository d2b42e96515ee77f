"""Rules that replace an operator by the function body in its ONNX schema.

Some bodies are not fit to use. Those of Softplus, ReduceL2 and ReduceLogSumExp overflow. Those of the normalizations
take the variance as a difference of squares, which cancels, and flatten with shapes that are computed at run time.
"""

from partita.rewrites.rule import built_in

_BODIES = {
    "Attention": "Reshape Transpose Mul MatMul Add Softmax",
    "Celu": "Div Elu Mul",
    "DepthToSpace": "Reshape Transpose",
    "Elu": "Less Exp Sub Mul Where",
    "GeGLU": "Gelu Mul",
    "Gelu": "Div Erf Sum Mul",
    "GreaterOrEqual": "Greater Equal Or",
    "HardSigmoid": "Mul Add Min Max",
    "HardSwish": "HardSigmoid Mul",
    "LeakyRelu": "Less Mul Where",
    "LessOrEqual": "Less Equal Or",
    "LogSoftmax": "ReduceMax Sub Exp ReduceSum Log",
    "Mish": "Softplus Tanh Mul",
    "PRelu": "Less Mul Where",
    "ReduceL1": "Abs ReduceSum",
    "ReduceLogSum": "ReduceSum Log",
    "ReduceSumSquare": "Mul ReduceSum",
    "Relu": "Max",
    "Selu": "Exp Mul Sub Less Where",
    "Shrink": "Less Add Sub Where",
    "Softmax": "ReduceMax Sub Exp ReduceSum Div",
    "Softsign": "Abs Add Div",
    "SpaceToDepth": "Reshape Transpose",
    "SwiGLU": "Swish Mul",
    "Swish": "Mul Sigmoid",
    "ThresholdedRelu": "Less Where",
}


def _name(op: str) -> str:
    return f"{op.lower()}-by-onnx-body"


RULES = tuple(built_in(_name(op), op, makes, lambda site: site.inlined()) for op, makes in _BODIES.items())
