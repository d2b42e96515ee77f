"""Inputs for a model when the user gives none.

A model declares types and some sizes, and not which values are valid. So this guesses from the names that exporters
use, in a few ways, and keeps the first guess that the model runs on.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partita.basics.errors import InputError
from partita.runtime.random_tensors import random_tensor
from partita.runtime.reference import ReferenceModel, SessionError
from partita.runtime.sessions import cause_of
from partita.runtime.values import Array, Shape, element_of, fixed_array, is_float, numpy_dtype

# A guess with more elements than this, which is 1 GiB of float32, is skipped.
MAX_ELEMENTS = 2**28

_PAST = re.compile(r"past|cache", re.IGNORECASE)
_BATCH = re.compile(r"batch|^[nb]$|^bs$", re.IGNORECASE)
_LENGTH = re.compile(r"len(gth)?s?$")
_ZEROS = re.compile(r"token_type|segment|^sid$|speaker|^use_cache")
_ONES = re.compile(r"mask|speed|scale")
_EMBEDDING = re.compile(r"style|embed")
_RATE = re.compile(r"^sr$|sampl(e|ing)_rate")


@dataclass(frozen=True)
class _Input:
    """One input of a model."""

    name: str
    declared: str
    """onnxruntime's name for its type, such as `seq(tensor(float))`."""
    shape: Shape


@dataclass(frozen=True)
class _Guess:
    """The sizes of open dimensions, by what they seem to be, and the range of the values."""

    length: int = 8
    past: int = 4
    side: int = 64
    integers: tuple[int, int] = (1, 50)
    positive: bool = False
    batch: int = 1
    """The size of a first axis. What looks like a batch may be a count of boxes, of which the model needs several."""


# They are tried in this order. Each that fails costs a run of the model, so small and likely ones come first.
_GUESSES = (
    _Guess(),
    _Guess(integers=(0, 2)),
    _Guess(length=1),
    _Guess(past=0),
    _Guess(batch=8),
    _Guess(length=32, side=32),
    _Guess(length=512, side=224, integers=(0, 2)),
    _Guess(length=16000, side=640, integers=(0, 2)),
    _Guess(length=4, side=4, integers=(1, 2), positive=True),
    _Guess(length=1, past=1, side=1, integers=(1, 2), positive=True),
    _Guess(length=1, past=0, side=1, integers=(0, 1), positive=True),
    _Guess(batch=512, integers=(0, 2)),
)


def made_up_feed(
    model: ReferenceModel,
    shapes: Mapping[str, Shape | None],
    fixed: Mapping[str, Any],
    check: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """The first guess that the model runs on, which is the same on every call.

    `shapes` replace those that the model declares, and `fixed` holds inputs' values as JSON. `check` may refuse a guess
    by raising `InputError`.
    """
    inputs = []
    for declared in model.runner.session.get_inputs():
        shape = shapes.get(declared.name)
        inputs.append(_Input(declared.name, declared.type, (declared.shape or []) if shape is None else shape))
    first_fault = ""
    for feed in _guesses(inputs, fixed):
        try:
            if check:
                check(feed)
            model.run(feed)
        except (InputError, MemoryError, SessionError) as error:
            first_fault = first_fault or cause_of(error)
        else:
            return feed
    cause = (
        f"The model fails on made-up inputs: {first_fault}" if first_fault else "The inputs are too large to make up."
    )
    raise InputError("inputs-needed", f"{cause}\nGive real ones with --inputs FILE.npz.", "inputs")


def _guesses(inputs: Sequence[_Input], fixed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    tried = set()
    has_integers = any("int" in each.declared for each in inputs)
    for guess in _GUESSES:
        shapes = _shapes(inputs, guess)
        key = (tuple(shapes.values()), has_integers and guess.integers, guess.positive)
        if key in tried or sum(np.prod(shape, dtype=float) for shape in shapes.values()) > MAX_ELEMENTS:
            continue
        tried.add(key)
        random = np.random.default_rng(0)
        lengths = [shape[1] for name, shape in shapes.items() if len(shape) > 1 and not _PAST.search(name)]
        sized = replace(guess, length=min(lengths, default=guess.length), past=_past_length(inputs, shapes))
        yield {
            each.name: fixed_array(fixed[each.name], numpy_dtype(element_of(each.declared)), each.shape or None)
            if each.name in fixed
            else _value(each, shapes[each.name], sized, random)
            for each in inputs
        }


def _shapes(inputs: Sequence[_Input], guess: _Guess) -> dict[str, tuple[int, ...]]:
    named: dict[str, int] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for each in sorted(inputs, key=_is_mask):
        sizes = []
        for axis, size in enumerate(each.shape):
            if not isinstance(size, int) or size < 0:
                label = size if isinstance(size, str) and size not in ("?", "-1") else ""
                size = named[label] if label in named else _size(each, axis, label, guess)
                # A decoder's mask covers the past too, whatever its exporter calls that dimension.
                if label not in named and _is_mask(each) and axis == len(each.shape) - 1 > 0:
                    tokens = [shape[1] for name, shape in shapes.items() if len(shape) == 2 and not _PAST.search(name)]
                    size = _past_length(inputs, shapes) + min(tokens, default=size)
                if label:
                    named[label] = size
            sizes.append(size)
        shapes[each.name] = tuple(sizes)
    return shapes


def _is_mask(spec: _Input) -> bool:
    return "mask" in spec.name.lower()


def _size(spec: _Input, axis: int, label: str, guess: _Guess) -> int:
    rank = len(spec.shape)
    if _BATCH.search(label) or (axis == 0 and rank > 1) or _LENGTH.search(spec.name.lower()):
        return guess.batch
    if _PAST.search(spec.name) or (_PAST.search(label) and not _is_mask(spec)):
        return guess.past if axis > 1 or label else 1
    if rank >= 4:
        return 3 if "channel" in label.lower() or (axis == 1 and not label) else guess.side
    return guess.length


def _past_length(inputs: Sequence[_Input], shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The length of a decoder's past, whose keys have the shape [batch, heads, past, head size]."""
    pasts = (shapes.get(each.name, ()) for each in inputs if _PAST.search(each.name) and "encoder" not in each.name)
    return next((shape[-2] for shape in pasts if len(shape) >= 3), 0)


def _value(spec: _Input, shape: tuple[int, ...], guess: _Guess, random: np.random.Generator) -> Any:
    if "map(" in spec.declared:
        item = _tensor("", numpy_dtype(element_of(spec.declared)), (), guess, random).item()
        pairs = {"a" if "map(string" in spec.declared else 1: item}
        return [pairs] if "seq(" in spec.declared else pairs
    dtype = numpy_dtype(element_of(spec.declared))
    if "seq(" in spec.declared:
        return [_tensor(spec.name.lower(), dtype, shape or (guess.length,), guess, random) for _ in range(3)]
    return _tensor(spec.name.lower(), dtype, shape, guess, random)


def _tensor(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], guess: _Guess, random: np.random.Generator
) -> Array:
    if dtype.kind == "O":
        return random_tensor(random, dtype, shape)
    values: Any
    if _ZEROS.search(name):
        values = np.zeros(shape)
    elif _ONES.search(name):
        values = np.ones(shape)
    elif is_float(dtype):
        # At full scale, a voice's style vector stretches each sound to its longest.
        values = random_tensor(random, np.dtype(float), shape, spread=0.1 if _EMBEDDING.search(name) else 1)
        values = np.abs(values) + 0.1 if guess.positive else values
    elif dtype.kind == "b":
        values = random_tensor(random, dtype, shape)
    elif _RATE.search(name):
        values = np.full(shape, 16000)
    elif _LENGTH.search(name):
        values = np.full(shape, guess.past if _PAST.search(name) else guess.length)
    elif "position" in name and shape:
        values = np.broadcast_to(guess.past + np.arange(shape[-1]), shape)
    else:
        values = random_tensor(random, dtype, shape, integers=range(*guess.integers))
    return np.array(values, order="C").astype(dtype)
