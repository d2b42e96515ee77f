"""Rules for rotary position embeddings."""

from onnx import TensorProto

from partita.modelgraph.onnx_model.plain_attention import rotate
from partita.rewrites.rule import built_in
from partita.rewrites.rule_types import Value
from partita.rewrites.rules.lengths import fixed_size, indexes, length_of
from partita.rewrites.site import Site


def rotated(s: Site, x: Value, angles: tuple[Value, Value], head_size: int, pairs: int, interleaved: bool) -> Value:
    """Rotate the first `pairs` pairs on the last of `x`'s four axes. `angles` are the cosines and the sines."""
    s.require(0 < 2 * pairs <= head_size, "its tables don't fit its heads")
    return rotate(s.op, x, *angles, head_size, pairs, interleaved)


def _embedding(s: Site, cos: Value, sin: Value, pairs: int, head_size: int) -> Value:
    """`cos` and `sin` are [batch, tokens, pairs]. The node's input has its heads on axis 1, or within its last axis."""
    rotary_size = s.attributes.get("rotary_embedding_dim") or head_size
    s.require(rotary_size == 2 * pairs, "its tables are not half as wide as the features that it rotates")
    has_heads = len(s.shape(s.x)) == 4
    cos, sin = (s.op("Unsqueeze", table, axes=[1 if has_heads else 2]) for table in (cos, sin))
    heads = s.x if has_heads else s.op("Reshape", s.x, shape=[0, 0, fixed_size(s, s.x, 2) // head_size, head_size])
    result = rotated(s, heads, (cos, sin), head_size, pairs, bool(s.attributes.get("interleaved")))
    return result if has_heads else s.op("Reshape", result, shape=[0, 0, fixed_size(s, s.x, 2)])


def _head_size(s: Site, pairs: int) -> int:
    if len(s.shape(s.x)) == 4:
        return fixed_size(s, s.x, 3)
    heads = s.attributes.get("num_heads")
    return fixed_size(s, s.x, 2) // heads if heads else 2 * pairs


def _standard(s: Site) -> Value:
    """ONNX's own body splits off the features that aren't rotated, even if there are none."""
    cos, sin, positions = s.input(1), s.input(2), s.optional(3)
    pairs = fixed_size(s, cos, -1)
    if positions:
        cos, sin = (s.op("Gather", table, positions) for table in (cos, sin))
    return _embedding(s, cos, sin, pairs, _head_size(s, pairs))


def _contributed(s: Site) -> Value:
    s.require(not s.attributes.get("is_packed_batching"), "its batch is packed")
    s.require(s.attributes.get("scale", 1) == 1, "it has a scale")
    positions, pairs = s.input(1), fixed_size(s, s.input(2), -1)
    if len(s.shape(positions)) < 2:
        # One number is the first token's position.
        offsets = s.op("Reshape", indexes(s, length_of(s, s.x, -2)), shape=[1, -1])
        positions = s.op("Add", s.op("Cast", positions, to=TensorProto.INT32), offsets)
    cos, sin = (s.op("Gather", s.input(at), positions) for at in (2, 3))
    return _embedding(s, cos, sin, pairs, _head_size(s, pairs))


_MAKES = "Slice Mul Add Sub Concat Unsqueeze"
RULES = (
    built_in("rotary-by-slices", "RotaryEmbedding", _MAKES, _standard),
    built_in("rotary-by-slices", "com.microsoft:RotaryEmbedding", f"{_MAKES} Gather", _contributed),
)
