"""Tells what depends on the past's length or on the number of new tokens, by inferring shapes at three small sizes.

With every size a number, inference follows all the shape arithmetic, whichever way an exporter wrote it.
"""

from partita.modelgraph.onnx_model.passes.fix_inputs import fix_inputs
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.typed_model import TypedModel

PAST = 5
_TOKENS = 2
"""Small sizes, so that inference follows the values of masks. A size of 1 would broadcast."""


class Sizes:
    def __init__(self, model: TypedModel, past: str, tokens: str | None) -> None:
        """`past` and `tokens` are names of dimensions. There is none for a model that takes just one token."""

        def inferred(past_size: int, count: int) -> dict[str, TensorInfo]:
            return fix_inputs(model.with_dims({past: past_size} | ({tokens: count} if tokens else {}))).shapes.infos

        self.tokens = _TOKENS if tokens else 1
        self.infos = inferred(PAST, _TOKENS)
        self.with_longer_past = inferred(PAST + 1, _TOKENS)
        self._with_more_tokens = inferred(PAST, _TOKENS + 1) if tokens else None

    def past_axes(self, tensor: str) -> list[int]:
        """Return the axes whose size changes with the past's length."""
        return _changed_axes(self.infos[tensor], self.with_longer_past[tensor])

    def token_axes(self, tensor: str) -> list[int]:
        """Return the axes that have an entry for each new token."""
        shape = self.infos[tensor].shape or ()
        if self._with_more_tokens is None:
            return [1] if shape[1:2] == (1,) else []
        changed = _changed_axes(self.infos[tensor], self._with_more_tokens[tensor])
        return [axis for axis in changed if shape[axis] == _TOKENS]


def _changed_axes(one: TensorInfo, other: TensorInfo) -> list[int]:
    pairs = enumerate(zip(one.shape or (), other.shape or (), strict=False))
    return [axis for axis, (old, new) in pairs if isinstance(old, int) and isinstance(new, int) and old != new]
