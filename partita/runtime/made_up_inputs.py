"""Inputs for a model when the user gives none.

A model declares types and some sizes, and not which values are valid. So this guesses from the names that exporters
use, in a few ways, and keeps the first guess that the model runs on. A check then varies that guess.
"""

import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from partita.basics.errors import InputError
from partita.runtime.random_tensors import random_tensor
from partita.runtime.reference import SessionError
from partita.runtime.sessions import cause_of
from partita.runtime.values import Array, Shape, element_of, fixed_array, is_float, numpy_dtype

# A guess with more elements than this, which is 1 GiB of float32, is skipped.
MAX_ELEMENTS = 2**28
# So is one with more than this, unless the fixed sizes alone come near it. More suit more models, and take longer.
_MOST_OPEN_ELEMENTS = 2**21
# How many of a table's first ids stand for its special tokens. With more, a short feed has few others.
_SPECIAL_IDS = 4

_PAST = re.compile(r"past|cache", re.IGNORECASE)
_BATCH = re.compile(r"batch|^[nb]$|^bs$", re.IGNORECASE)
_LENGTH = re.compile(r"len(gth)?s?$")
_ZEROS = re.compile(r"token_type|segment|^sid$|speaker|^use_cache")
_ONES = re.compile(r"mask|speed|scale")
_EMBEDDING = re.compile(r"style|embed")
TOKEN_COUNTS = re.compile(r"seqlens_k|(total|past)_seq(uence)?_len")
"""The names of the inputs that count a decoder's tokens so far."""
_OF_OTHERS = re.compile(r"encoder|position|state|^[hc]\d*$")
_RATE = re.compile(r"^sr$|sampl(e|ing)_rate")


class DeclaredInput(NamedTuple):
    name: str
    type: str
    """onnxruntime's name for its type, such as `seq(tensor(float))`."""
    shape: Shape | None = None


@dataclass(frozen=True)
class _Input:
    """One input of a model."""

    name: str
    declared: str
    shape: Shape
    rows: int = 0
    """The size of the table that it picks from, if it does."""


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
    seed: int = 0
    spread: float = 1.0
    offset: float = 0.0
    uses_tables: bool = True
    """Whether ids come from the whole of their table, and not from `integers`."""
    has_common_ids: bool = False
    """Whether many are its first rows: special and frequent tokens, at which a transformer's values are largest."""
    is_irregular: bool = False
    """Whether masks and lengths have padding, scales aren't 1, and an image has patches and isn't square."""
    has_nan: bool = False
    has_optionals: bool = True
    is_buffer: bool = False
    """Whether a cache of a fixed size holds only `past` tokens, and has room for more."""


class TriedFeed(NamedTuple):
    """A feed that the model runs on, with its outputs."""

    guess: _Guess
    feed: dict[str, Any]
    outputs: dict[str, Any]


# They are tried in this order. Each that fails costs a run of the model, so small and likely ones come first.
_GUESSES = (
    _Guess(),
    _Guess(integers=(0, 2), uses_tables=False),
    _Guess(length=1),
    _Guess(past=0),
    _Guess(past=0, is_buffer=True),
    _Guess(past=0, length=1, is_buffer=True),
    _Guess(batch=8),
    _Guess(length=32, side=32),
    _Guess(length=512, side=224, integers=(0, 2)),
    _Guess(length=16000, side=640, integers=(0, 2)),
    _Guess(length=4, side=4, integers=(1, 2), positive=True),
    _Guess(length=1, past=1, side=1, integers=(1, 2), positive=True),
    _Guess(length=1, past=0, side=1, integers=(0, 1), positive=True),
    _Guess(batch=512, integers=(0, 2)),
)
# For an output that shows nothing: values that are larger, smaller, of one sign, or like pixels.
_OTHER_VALUES: tuple[dict[str, Any], ...] = (
    {"spread": 8, "integers": (-4, 5)},
    {"spread": 0.1, "integers": (0, 2), "uses_tables": False},
    {"spread": 0.25, "offset": 0.5, "integers": (0, 4)},
    {"offset": 3, "integers": (1, 2)},
    {"offset": -3, "integers": (-2, 0), "positive": False},
    {"spread": 64, "offset": 128, "integers": (0, 128)},
    {"spread": 100, "integers": (-100, 100)},
    {"spread": 0.001, "integers": (0, 1)},
    {"spread": 0, "integers": (0, 3), "positive": False},
    {"has_optionals": False},
)


class FeedMaker:
    """Makes feeds that a model runs on, which are the same on every call."""

    def __init__(
        self,
        run: Callable[[dict[str, Any]], dict[str, Any]],
        inputs: Sequence[DeclaredInput],
        shapes: Mapping[str, Shape | None],
        fixed: Mapping[str, Any],
        up_to: Mapping[str, int],
        tables: Mapping[str, int],
        check: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        """`shapes` replace those that the model declares, and `fixed` holds inputs' values as JSON.

        `up_to` limits open dimensions, and `tables` has the number of rows that an input's ids pick from. `check` may
        refuse a guess by raising `InputError`.
        """
        self._run, self._fixed, self._up_to, self._check = run, fixed, up_to, check
        self._inputs = []
        for declared in inputs:
            shape = shapes.get(declared.name)
            shape = (declared.shape or []) if shape is None else shape
            self._inputs.append(_Input(declared.name, declared.type, shape, tables.get(declared.name, 0)))
        self._first_fault = ""
        self._first: TriedFeed | None = None
        self._convert: Callable[[dict[str, Any]], dict[str, Any]] = dict

    def feeding(
        self, convert: Callable[[dict[str, Any]], dict[str, Any]], run: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> "FeedMaker":
        """A maker of feeds for another model, `run`, which are what `convert` makes of this one's guesses."""
        other = copy.copy(self)
        other._convert, other._run, other._first = convert, run, None
        return other

    def first(self) -> TriedFeed:
        """The first guess that the model runs on."""
        if trial := self._first or next(self._trials(_GUESSES), None):
            self._first = trial
            return trial
        fault = self._first_fault
        cause = f"The model fails on made-up inputs: {fault}" if fault else "The inputs are too large to make up."
        raise InputError("inputs-needed", f"{cause}\nGive real ones with --inputs FILE.npz.", "inputs")

    def typical(self) -> list[TriedFeed]:
        """The first guess, a longer one with padding, and one with common tokens, as far as the model runs on them."""
        first = self.first()
        irregular = replace(first.guess, seed=1, is_irregular=True)
        guesses = [replace(irregular, length=irregular.length + 24), irregular, replace(first.guess, seed=1)]
        has_ids = first.guess.uses_tables and any(each.rows for each in self._inputs)
        common = [replace(first.guess, seed=2, has_common_ids=True)] * has_ids
        return [first, *islice(self._trials(guesses), 1), *self._trials(common)]

    def like_text(self) -> TriedFeed:
        """The first guess, with common tokens as a text has them."""
        first = self.first()
        return next(self._trials([replace(first.guess, has_common_ids=True)]), first)

    def varied(self, first: TriedFeed) -> list[TriedFeed]:
        """Two feeds with other values, padding and sizes, and one for each dimension that still had one size only."""
        base, trials = first.guess, [first]
        larger = {"batch": base.batch + 1, "length": base.length + 25, "past": base.past + 3, "side": base.side + 32}
        smaller = {"batch": base.batch + 2, "length": 3, "past": 2, "side": 32}
        for seed, sizes in enumerate((larger, smaller), 1):
            guesses = [
                replace(base, seed=seed, is_irregular=is_irregular, **each)  # type: ignore[arg-type]
                for each in (sizes, sizes | {"batch": base.batch}, {})
                for is_irregular in (True, False)
            ]
            trials += islice(self._trials(guesses), 1)
        for role, size in larger.items():
            for other in (size, 2 * getattr(base, role), smaller[role], 1):
                guess = replace(base, seed=len(trials), **{role: other})  # type: ignore[arg-type]
                if self._has_second_size(guess, trials):
                    trials += self._trials([guess])
        return trials[1:]

    def other_values(self, like: Sequence[TriedFeed], with_nan: bool) -> Iterator[TriedFeed]:
        """Feeds of the sizes of those in `like`, with values of other ranges. Each is made when it is asked for."""
        pairs = product(like, [*_OTHER_VALUES, *[{"has_nan": True}] * with_nan])
        return self._trials(replace(each.guess, seed=seed, **values) for seed, (each, values) in enumerate(pairs, 100))

    def first_steps(self) -> Iterator[TriedFeed]:
        """Feeds that may start a sequence: with no past, and with ever fewer tokens, which leave a cache more room."""
        sizes = product((4, 1), (True, False))
        starts = [_Guess(length=length, past=0, is_buffer=is_buffer) for length, is_buffer in sizes]
        yield from self._trials(starts)
        yield from islice(self._trials(_GUESSES), 1)

    def _has_second_size(self, guess: _Guess, trials: Sequence[TriedFeed]) -> bool:
        """Whether the guess has another size for an axis that has the same in all the trials."""
        new, *old = (
            [size for shape in _shapes(self._inputs, each, self._up_to).values() for size in shape]
            for each in (guess, *(trial.guess for trial in trials))
        )
        return any(len(set(sizes)) == 1 and size not in sizes for size, *sizes in zip(new, *old, strict=True))

    def _trials(self, guesses: Iterable[_Guess]) -> Iterator[TriedFeed]:
        """Those of the guesses that the model runs on. One that gives the same feed as an earlier one is skipped."""
        tried = set()
        has_integers = any("int" in each.declared for each in self._inputs)
        least = _elements(_shapes(self._inputs, _Guess(length=1, past=1, side=1), self._up_to))
        most = min(MAX_ELEMENTS, max(_MOST_OPEN_ELEMENTS, 128 * least))
        for guess in guesses:
            shapes = _shapes(self._inputs, guess, self._up_to)
            integers = has_integers and (guess.integers, guess.is_buffer)
            key = (tuple(shapes.values()), integers, guess.positive, guess.seed, guess.is_irregular)
            if key in tried or _elements(shapes) > most:
                continue
            tried.add(key)
            feed = self._feed(guess, shapes)
            try:
                if self._check:
                    self._check(feed)
                feed = self._convert(feed)
                outputs = self._run(feed)
            except (InputError, MemoryError, SessionError) as error:
                self._first_fault = self._first_fault or cause_of(error)
            else:
                yield TriedFeed(guess, feed, outputs)

    def _feed(self, guess: _Guess, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        random = np.random.default_rng(guess.seed)
        lengths = [shape[1] for name, shape in shapes.items() if len(shape) > 1 and not _PAST.search(name)]
        length = token_count(shapes) or min(lengths, default=guess.length)
        sized = replace(guess, length=length, past=_past_length(self._inputs, shapes, guess))
        return {
            each.name: fixed_array(self._fixed[each.name], numpy_dtype(element_of(each.declared)), each.shape or None)
            if each.name in self._fixed
            else _value(each, shapes[each.name], sized, random)
            for each in self._inputs
        }


def _elements(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def token_count(shapes: Mapping[str, tuple[int, ...]]) -> int | None:
    """How many new tokens a decoder's feed has, as ids or as embeddings."""
    return min(
        (
            shape[1]
            for name, shape in shapes.items()
            if (len(shape) == 2 or (len(shape) == 3 and not _OF_OTHERS.search(name)))
            and not (_PAST.search(name) or "mask" in name.lower() or TOKEN_COUNTS.search(name))
        ),
        default=None,
    )


def _shapes(inputs: Sequence[_Input], guess: _Guess, up_to: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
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
                    size = _past_length(inputs, shapes, guess) + (token_count(shapes) or size)
                size = min(size, up_to.get(label or f"{each.name}[{axis}]", size))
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
        side = guess.side * 2 if guess.is_irregular and axis == rank - 1 else guess.side
        return 3 if "channel" in label.lower() or (axis == 1 and not label) else side
    return guess.length


def _past_length(inputs: Sequence[_Input], shapes: Mapping[str, tuple[int, ...]], guess: _Guess) -> int:
    """The length of a decoder's past, whose keys have the shape [batch, heads, past, head size]."""
    pasts = (shapes.get(each.name, ()) for each in inputs if _PAST.search(each.name) and "encoder" not in each.name)
    length = next((shape[-2] for shape in pasts if len(shape) >= 3), 0)
    return min(length, guess.past) if guess.is_buffer else length


def _value(spec: _Input, shape: tuple[int, ...], guess: _Guess, random: np.random.Generator) -> Any:
    if "optional(" in spec.declared and not guess.has_optionals:
        return None
    if "map(" in spec.declared:
        item = _tensor("", numpy_dtype(element_of(spec.declared)), (), guess, random).item()
        pairs = {"a" if "map(string" in spec.declared else 1: item}
        return [pairs] if "seq(" in spec.declared else pairs
    dtype = numpy_dtype(element_of(spec.declared))
    if "seq(" in spec.declared:
        return [_tensor(spec.name.lower(), dtype, shape or (guess.length,), guess, random) for _ in range(3)]
    name = spec.name.lower()
    is_named = _ONES.search(name) or _LENGTH.search(name) or "position" in name
    if spec.rows and guess.uses_tables and not is_named:
        return (_common_ids if guess.has_common_ids else _ids)(spec.rows, shape, random).astype(dtype)
    return _tensor(name, dtype, shape, guess, random)


def _ids(rows: int, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """One id from each of as many equal parts of the table, in random order. Three or more include both ends."""
    count = math.prod(shape)
    ids = ((np.arange(count) + random.random(count)) * rows / max(count, 1)).astype(np.int64)
    if count > 2:
        ids[[0, -1]] = 0, rows - 1
    return random.permutation(ids).reshape(shape)


def _common_ids(rows: int, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """The table's first ids, and others that thin out as a text's words do, in random order.

    On special tokens alone, a language model amplifies rounding far more than on any text.
    """
    count = math.prod(shape)
    others = np.geomspace(_SPECIAL_IDS, max(rows, _SPECIAL_IDS), max(0, count - _SPECIAL_IDS), endpoint=False)
    ids = np.concatenate([np.arange(min(count, _SPECIAL_IDS)), others.astype(np.int64)])
    return random.permutation(ids % rows).reshape(shape)


def _patches(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """An image of flat areas and edges at several scales. Some of a trained network's filters ignore noise."""
    image = np.zeros(shape)
    for side in (2, 5, 13, 32):
        rows, columns = (np.arange(size) // side for size in shape[-2:])
        grid = (shape[-2] // side + 1, shape[-1] // side + 1)
        # As in a photo, the channels mostly agree.
        levels = random.normal(0, 0.6, grid) + random.normal(0, 0.4, (*shape[:-2], *grid))
        image += levels[..., rows[:, None], columns]
    return image


def _mask(shape: tuple[int, ...], guess: _Guess) -> Array:
    """Ones for the tokens so far. Padding is at the end of the last row, or at its start if there is a past."""
    mask = np.ones(shape)
    if guess.is_buffer and shape:
        mask[..., guess.past + guess.length :] = 0
    elif guess.is_irregular and shape and mask.size:
        last = mask[-1] if len(shape) > 1 else mask
        last[..., slice(guess.past // 2) if guess.past else slice(_unpadded(shape[-1]), None)] = 0
    return mask


def _unpadded(length: int) -> int:
    return math.ceil(length * 0.6) if length > 2 else min(length, 1)


def _tensor(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], guess: _Guess, random: np.random.Generator
) -> Array:
    if dtype.kind == "O":
        return random_tensor(random, dtype, shape)
    values: Any
    if _ZEROS.search(name):
        values = np.zeros(shape)
    elif "mask" in name:
        values = _mask(shape, guess)
    elif _ONES.search(name):
        values = random.uniform(0.6, 1.2, shape) if guess.is_irregular and is_float(dtype) else np.ones(shape)
    elif is_float(dtype):
        # At full scale, a voice's style vector stretches each sound to its longest.
        spread = guess.spread * (0.1 if _EMBEDDING.search(name) else 1)
        values = random_tensor(random, np.dtype(float), shape, spread=spread)
        if guess.is_irregular and len(shape) >= 4:
            values = values / 4 + spread * _patches(shape, random)
        values = np.array(values + guess.offset)
        if guess.has_nan:
            values.flat[::3], values.flat[1::4], values.flat[2::5] = np.nan, np.inf, -np.inf
        values = np.abs(values) + 0.1 if guess.positive else values
    elif dtype.kind == "b":
        # A single flag must be tried both ways, which chance wouldn't ensure.
        values = random_tensor(random, dtype, shape) if math.prod(shape) > 1 else np.full(shape, not guess.seed % 2)
    else:
        values = _integers(name, dtype, shape, guess, random)
    return np.array(values, order="C").astype(dtype)


def _integers(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], guess: _Guess, random: np.random.Generator
) -> Array:
    values: Array
    if _RATE.search(name):
        values = np.full(shape, 16000)
    elif "seqlens_k" in name:
        values = np.full(shape, guess.past + guess.length - 1)
    elif TOKEN_COUNTS.search(name) and "total" in name:
        values = np.full(shape, guess.past + guess.length)
    elif _LENGTH.search(name):
        values = np.full(shape, guess.past if _PAST.search(name) else guess.length)
        if guess.is_irregular and values.size and not _PAST.search(name):
            values.flat[-1] = _unpadded(guess.length)
    elif "position" in name and shape:
        values = np.broadcast_to(guess.past + np.arange(shape[-1]), shape)
    elif guess.is_irregular and dtype.itemsize == 1:
        values = random.integers(256, size=shape)
    else:
        values = random_tensor(random, dtype, shape, integers=range(*guess.integers))
    return values
