"""A rule for one-dimensional convolutions, on devices that have only two-dimensional ones."""

from partita.modelgraph.graph import Node
from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.site import Site


def _is_one_dimensional(node: Node) -> bool:
    return any(tensor and tensor.shape and len(tensor.shape) == 3 for tensor in node.operands[1:2])


def _conv_by_2d(s: Site) -> Value:
    """Add a last axis of 1, which Reshape can add and drop whatever the other sizes are."""
    given = s.attributes
    settings = {name: [*value, 1] for name, value in given.items() if name in ("kernel_shape", "strides", "dilations")}
    if "pads" in given:
        settings["pads"] = [given["pads"][0], 0, given["pads"][1], 0]
    value = s.value(s.input(1))
    weight = s.op("Unsqueeze", s.input(1), axes=[3]) if value is None else value[..., None]
    image = s.op("Unsqueeze", s.x, axes=[3])
    result = s.op("Conv", image, weight, s.optional(2), auto_pad=given["auto_pad"], group=given["group"], **settings)
    return s.op("Squeeze", result, axes=[3])


RULES = (built_in("conv1d-by-conv2d", "Conv", "Unsqueeze Conv Squeeze", _conv_by_2d, _is_one_dimensional),)
