"""The operators whose results differ from run to run.

They are those with a `seed` in the schemas of ONNX and onnxruntime, but for MurmurHash3, whose seed is part of a hash.
"""

from collections.abc import Sequence
from typing import Any

from onnx import NodeProto, helper

RANDOM_OPERATORS: dict[str, tuple[str, float | int | None]] = {
    "Bernoulli": ("", 1.0),
    "Dropout": ("", 1),
    "Multinomial": ("", 1.0),
    "RandomNormal": ("", 1.0),
    "RandomNormalLike": ("", 1.0),
    "RandomUniform": ("", 1.0),
    "RandomUniformLike": ("", 1.0),
    "BiasDropout": ("com.microsoft", 1),
    "BitmaskBiasDropout": ("com.microsoft", 1),
    "BitmaskDropout": ("com.microsoft", 1),
    "Sampling": ("com.microsoft", None),
}
"""Each operator's domain, and a value for its `seed` attribute. Sampling takes its seed as an input instead."""

# Dropout is random only in training mode, which is its input at this position.
_TRAINING_MODE = 2


def may_be_random(node: NodeProto, known_inputs: Sequence[Any] = ()) -> bool:
    """`known_inputs` has the node's input arrays by position, with None for those that are known only at run time."""
    if node.op_type != "Dropout":
        return node.op_type in RANDOM_OPERATORS
    if len(node.input) <= _TRAINING_MODE or not node.input[_TRAINING_MODE]:
        return False
    is_training = known_inputs[_TRAINING_MODE] if known_inputs else None
    return is_training is None or bool(is_training.any())


def give_seed(node: NodeProto) -> None:
    """Makes a random node draw the same numbers in every session. A seed that it has stays."""
    domain, seed = RANDOM_OPERATORS[node.op_type]
    has_seed = any(attribute.name == "seed" for attribute in node.attribute)
    if seed is not None and not has_seed and node.domain.removeprefix("ai.onnx") == domain:
        node.attribute.append(helper.make_attribute("seed", seed))
