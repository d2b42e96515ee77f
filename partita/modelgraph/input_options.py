"""The options that change how a model is read: its inputs' sizes and values, its tensors' types, and its part."""

import json
import re
from typing import Annotated, Any, Generic, NamedTuple, Never, TypedDict

from partita.basics.errors import InputError, quoted
from partita.basics.options.declaration import Option, Unparsed
from partita.basics.options.syntax import Entries
from partita.basics.text_files import check_nesting, parse_json

LARGEST_DIMENSION = 2**40
_TENSOR_TYPE = re.compile(r"(\w+)\s*(?:\[(.*)\])?")
_STATED_SIZE = re.compile(r"[0-9]{1,12}|\?|-1")


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...] | None
    """None where the rank is unknown. A size is None where it is unknown."""

    def __str__(self) -> str:
        if self.shape is None:
            return self.dtype
        return f"{self.dtype}[{'x'.join('?' if size is None else str(size) for size in self.shape)}]"


def bad_tensor_type(name: str, text: str, hint: str = "") -> InputError:
    message = f"Can't read the type {quoted(text)} for tensor {quoted(name)}.{hint}"
    return InputError("bad-tensor-type", f"{message} Write it like float32 or float32[1x?x3].", "tensor_type")


def _size(given: Any) -> int:
    if type(given) not in (int, str) or not 0 <= int(given) <= LARGEST_DIMENSION:
        raise ValueError(given)
    return int(given)


class Sizes(Entries):
    def parse_value(self, name: str, given: Any, option: Option) -> int:
        return _size(given)


class _Shapes(Entries):
    def parse_value(self, name: str, given: Any, option: Option) -> tuple[int, ...]:
        if isinstance(given, str):
            text = given.strip("[]() ")
            given = re.split("[xX,\u00d7]", text) if text else []
        return tuple(map(_size, given if isinstance(given, list) else [given]))

    def value_json(self, value: tuple[int, ...]) -> str:
        return "x".join(map(str, value))


class _Values(Entries):
    """The text after the = is JSON. A string in a dict is the value itself."""

    def split(self, text: str) -> tuple[str, Any]:
        name, value = super().split(text)
        try:
            return name, parse_json(value.lower() if value.lower() in ("true", "false") else value, "value")
        except InputError:
            raise ValueError(text) from None

    def parse_value(self, name: str, given: Any, option: Option) -> Any:
        check_nesting(given, option.name)
        # No input can be fixed at NaN or infinity, and a JSON request can't hold them.
        json.dumps(given, allow_nan=False)
        return given

    def text(self, name: str, value: Any) -> str:
        # The last = ends the name.
        return f"{name}=" + json.dumps(value).replace("=", "\\u003d")


class _TensorTypes(Entries):
    """The data type's name is checked when the model is read, since only onnx knows them all."""

    def parse_value(self, name: str, given: Any, option: Option) -> TensorType:
        text = super().parse_value(name, given, option)
        match = _TENSOR_TYPE.fullmatch(text.lower())
        sizes = [size.strip() for size in re.split("[x,]", match[2])] if match and match[2] else []
        if not match or not all(map(_STATED_SIZE.fullmatch, sizes)):
            raise bad_tensor_type(name, text)
        shape = tuple(int(size) if size.isdigit() else None for size in sizes)
        return TensorType(match[1], None if match[2] is None else shape)

    def value_json(self, value: TensorType) -> str:
        return str(value)


class InputKeywords(TypedDict, Generic[Unparsed], total=False):
    shape: Annotated[
        dict[str, tuple[int, ...]] | Unparsed,
        Option(
            "NAME=1x3x48x320",
            "Fixes an input's shape.",
            example="x=1x3x224x224",
            label="Input shapes",
            group="sizes",
            syntax=_Shapes(),
        ),
    ]
    dim: Annotated[
        dict[str, int] | Unparsed,
        Option(
            "NAME=N",
            "Fixes a named dimension.",
            example="batch_size=1",
            label="Fixed dimensions",
            group="sizes",
            syntax=Sizes(),
        ),
    ]
    assume: Annotated[
        dict[str, int] | Unparsed,
        Option(
            "NAME=N",
            "Prices the plan at this size of a dimension, which stays open.",
            example="sequence_length=128",
            label="Assumed sizes",
            group="sizes",
            syntax=Sizes(),
        ),
    ]
    up_to: Annotated[
        dict[str, int] | Unparsed,
        Option(
            "NAME=N",
            "Sets an open dimension's largest size. Memory limits hold up to it, and a larger input is refused.",
            example="sequence_length=2048",
            label="Largest sizes",
            group="sizes",
            syntax=Sizes(),
        ),
    ]
    value: Annotated[
        dict[str, Any] | Unparsed,
        Option(
            "NAME=JSON",
            "Fixes an input's value.",
            example="sr=16000",
            label="Fixed values",
            group="sizes",
            syntax=_Values(),
        ),
    ]
    start: Annotated[
        list[str] | Unparsed,
        Option(
            "TENSOR",
            "Plans only the part of the model after this tensor, which becomes an input.",
            example="features",
            label="Start tensors",
            group="sizes",
        ),
    ]
    end: Annotated[
        list[str] | Unparsed,
        Option(
            "TENSOR",
            "Plans only the part of the model up to this tensor, which becomes an output. A glob picks outputs.",
            example="scores",
            label="End tensors",
            group="sizes",
        ),
    ]
    tensor_type: Annotated[
        dict[str, TensorType] | Unparsed,
        Option(
            "NAME=float32[1x3]",
            "Gives the type of a tensor that a custom operator makes. The shape may be left out.",
            example="y=float32[1x3]",
            label="Tensor types",
            group="sizes",
            syntax=_TensorTypes(),
        ),
    ]


class InputOptions(InputKeywords[Never]):
    """The parsed values of the options that change how a model is read."""
