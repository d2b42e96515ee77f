"""The kinds of value that devices files and cost tables hold, each with its check."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from partita.basics.errors import did_you_mean, quoted
from partita.basics.field_docs import describe_fields

DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool", "string"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"),
    *("float6_e2m3fn", "float6_e3m2fn"),
)
MAX_MS = 1e12

# "float" is 32 bits to ONNX and 64 to NumPy, so other spellings are offered a correction, and never taken.
_OTHER_SPELLINGS = {"float": "float32", "fp32": "float32", "fp16": "float16", "half": "float16", "double": "float64"}
# Zero-width joiners, as in Persian and in emoji, and the tags in the emoji of flags.
_JOINERS = re.compile("[\u200c\u200d\U000e0020-\U000e007f]")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


class Spec(BaseModel):
    """The base of the models that users write by hand. It is frozen, and refuses unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, json_schema_extra=describe_fields)

    @field_validator("*")
    @classmethod
    def _in_key_order(cls, value: Any) -> Any:
        """Sorts every mapping by key. A plan's id ignores their order, so nothing that is written may depend on it."""
        if not isinstance(value, dict):
            return value
        return {key: cls._in_key_order(value[key]) for key in sorted(value)}


def parse_size(value: Any) -> Any:
    """Converts a size such as "8MiB" or "1.5 GB" to bytes. A value that isn't text is left for pydantic to check."""
    if not isinstance(value, str):
        return _no_boolean(value)
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError(f"should be a size such as 8MiB, 1.5GB or 4096, not {quoted(value)}.")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** (" kmgt".index((prefix or " ").lower())))


def operator_name(text: str) -> str:
    """Removes the prefix of ONNX's own domain from an operator's name, since nodes don't have it."""
    return text.removeprefix("ai.onnx:") or text


def is_visible(text: str) -> bool:
    """Whether `text` is not empty, and has only printable characters and the joiners between them."""
    shown = _JOINERS.sub("", text)
    return bool(shown) and shown.isprintable()


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}.")
    return value


def _digits_as_text(value: Any) -> Any:
    """Turns an integer back into text. Exporters give nodes names like "123", which YAML reads as a number."""
    return str(value) if type(value) is int else value


def _name(text: str) -> str:
    name = text.strip()
    if len(name) > 256 or not is_visible(name):
        raise ValueError(f"should be 1 to 256 printable characters, not {quoted(text, 40)}.")
    return name


def _dtype(text: str) -> str:
    name = text.strip().lower()
    if name not in DTYPES:
        hint = did_you_mean(_OTHER_SPELLINGS.get(name, name), DTYPES) or f" The types are {', '.join(DTYPES)}."
        raise ValueError(f"unknown data type {quoted(text)}.{hint}")
    return name


NotBoolean = BeforeValidator(_no_boolean)
Count = Annotated[int, Field(ge=0, le=2**31), NotBoolean]
Positive = Annotated[int, Field(ge=1, le=2**31), NotBoolean]
Milliseconds = Annotated[float, Field(ge=0, le=MAX_MS), NotBoolean]
Speed = Annotated[float, Field(ge=1e-9), NotBoolean]
Size = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(parse_size, json_schema_input_type=int | str)]
NodeName = Annotated[str, BeforeValidator(_digits_as_text)]
Name = Annotated[NodeName, AfterValidator(_name)]
Operator = Annotated[Name, AfterValidator(operator_name)]
Dtype = Annotated[str, AfterValidator(_dtype), Field(json_schema_extra={"enum": list(DTYPES)})]
