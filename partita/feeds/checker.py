"""Checks a request's inputs against the plan, so that a mistake is named before any piece runs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from partita.basics.errors import InputError, did_you_mean, listed, printable, quoted
from partita.modelgraph.open_sizes import open_axes
from partita.planning.plan import Plan, PlannedTensor
from partita.runtime.sessions import ort
from partita.runtime.value_text import dtype_text, shape_text
from partita.runtime.values import Array, fits, fixed_array, for_python, is_float, is_narrow, numpy_dtype


def input_specs(plan: Plan) -> dict[str, PlannedTensor]:
    """What the plan knows of each model input, in declared order."""
    known = {tensor.name: tensor for tensor in plan.tensors if tensor.role == "input"}
    return {
        name: known.get(name) or PlannedTensor(role="input", index=-position - 1, name=name)
        for position, name in enumerate(plan.inputs)
    }


class FeedChecker:
    def __init__(self, plan: Plan, optional: Collection[str] = ()) -> None:
        """The inputs in `optional` are None if they are left out."""
        self._plan = plan
        self._specs = input_specs(plan)
        self._dtypes = {name: _dtype_of(spec) for name, spec in self._specs.items()}
        self._optional = frozenset(optional)
        read = {index for subgraph in plan.subgraphs for index in subgraph.input_indexes}
        self._unread = {
            name
            for name, spec in self._specs.items()
            if spec.index not in read and spec.kind == "tensor" and spec.dtype and name not in plan.fixed_values
        }
        self._required = {
            name for name, spec in self._specs.items() if spec.kind != "optional" and name not in plan.fixed_values
        } - {*self._unread, *optional}
        self._accepted: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        """The last type and shape of each input that passed, so that a feed like the last one is not checked again."""

    def checked(self, feed: Mapping[str, Any], copy: bool = False) -> list[Any]:
        """The model's inputs in declared order. With `copy`, the caller may go on to change its arrays."""
        if not isinstance(feed, dict) and not isinstance(feed, Mapping):
            raise _wrong(f"Give the inputs as a dict from name to array, not a {type(feed).__name__}.")
        if feed.keys() != self._required:
            self._check_names(feed)
            for name in self._plan.fixed_values.keys() & feed.keys():
                self._check_fixed(name, feed[name])
        values = []
        for name, spec in self._specs.items():
            value = feed.get(name)
            if value is None and name in self._optional:
                pass
            elif value is None and name in self._unread:
                # No piece reads it, but the whole model, which `verify` runs, needs a value.
                shape = [size if isinstance(size, int) and size >= 0 else 1 for size in spec.shape or ()]
                value = np.zeros(shape, self._dtypes[name])
            elif type(value) is not np.ndarray or self._accepted.get(name) != (value.dtype, value.shape):
                value = self._value(spec, value, copy)
            elif copy:
                value = value.copy()
            values.append(value)
        return values

    def copy_of(self, name: str, value: Any) -> Any:
        """A checked copy of one input."""
        return self._value(self._specs[name], value, copy=True)

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        plan = self._plan
        for name in feed:
            if name in self._specs or name in plan.fixed_values:
                continue
            if name in plan.frozen_inputs:
                raise _wrong(
                    f"The input {quoted(name)} has an initializer, so it was frozen as a weight and can't be fed. "
                    "Leave it out."
                )
            hint = did_you_mean(str(name), plan.inputs) or f" Its inputs are {listed(plan.inputs, 10) or 'none'}."
            if name == "arr_0":
                hint += " Name the arrays: numpy.savez(file, NAME=array)."
            raise _wrong(f"The model has no input {quoted(str(name))}.{hint}")
        missing = [spec for name, spec in self._specs.items() if name in self._required and name not in feed]
        if missing:
            shown = "; ".join(f"{quoted(spec.name)}{_described(spec)}" for spec in missing[:5])
            more = f"; and {len(missing) - 5} more" if len(missing) > 5 else ""
            is_state = {spec.name for spec in missing} <= {each.input for each in plan.state}
            hint = " That is state, which only a sequence keeps: use executor.sequence(), or a sequence_id over HTTP."
            raise _wrong(f"Missing input{'s' * (len(missing) > 1)}: {shown}{more}.{hint * is_state}")

    def _check_fixed(self, name: str, value: Any) -> None:
        fixed = self._plan.fixed_values[name]
        try:
            given = np.asarray(value)
            wanted = np.asarray(fixed, self._dtypes.get(name) or given.dtype)
            rounded = given.astype(wanted.dtype) if is_float(wanted.dtype) else given
            same = (wanted.ndim == 0 or wanted.size == given.size) and np.all(rounded.ravel() == wanted.ravel())
        except (ValueError, TypeError, OverflowError):
            same = False
        if not same:
            raise _wrong(
                f"The input {quoted(name)} was fixed to {printable(str(fixed)[:80])} when the model was partitioned. "
                "Leave it out, or partition again with another --value."
            )

    def _value(self, spec: PlannedTensor, value: Any, copy: bool) -> Any:
        dtype = self._dtypes[spec.name]
        if spec.name in self._plan.fixed_values:
            return fixed_array(self._plan.fixed_values[spec.name], dtype, spec.shape)
        if value is None and spec.kind == "optional":
            return None
        if spec.kind == "map":
            if not isinstance(value, Mapping):
                raise _wrong(f"The input {quoted(spec.name)} is a map. Give a dict.")
            return dict(value)
        if spec.kind == "sequence" or (spec.kind == "optional" and _is_list_of_arrays(value)):
            if not isinstance(value, list | tuple):
                raise _wrong(
                    f"The input {quoted(spec.name)} is a sequence. Give a list of arrays, or in an .npz file "
                    f"{quoted(spec.name + '[0]')}, {quoted(spec.name + '[1]')} and so on."
                )
            return [item if isinstance(item, dict) else _array(spec.name, item, dtype, copy) for item in value]
        array = _array(spec.name, value, dtype, copy)
        if spec.shape is not None and not fits(array.shape, spec.shape):
            raise _wrong(
                f"The input {quoted(spec.name)} has shape {shape_text(array.shape)}, and the bundle takes "
                f"{shape_text(spec.shape)}. Reshape it, or partition the model for that shape."
            )
        check_up_to(self._plan, spec, array.shape)
        if dtype is not None and dtype.kind != "O":
            self._accepted[spec.name] = (dtype, array.shape)
        return array


def check_up_to(plan: Plan, spec: PlannedTensor, shape: Sequence[int]) -> None:
    """Refuses an input that is larger than `--up-to` allowed."""
    for axis, name in open_axes(spec.name, spec.shape) if plan.up_to else ():
        if shape[axis] > plan.up_to.get(name, shape[axis]):
            raise _wrong(
                f"The input {quoted(spec.name)} has shape {shape_text(shape)}, and the bundle takes {quoted(name)} up "
                f"to {plan.up_to[name]:,}. Give a smaller input, or partition again with a larger --up-to."
            )


def _dtype_of(spec: PlannedTensor) -> np.dtype[Any] | None:
    try:
        return numpy_dtype(spec.dtype) if spec.dtype else None
    except (TypeError, ValueError):
        raise _wrong(f"Partita can't feed {quoted(spec.name)}, whose type is {quoted(str(spec.dtype))}.") from None


def _wrong(message: str) -> InputError:
    return InputError("bad-input", message, "inputs")


def _described(spec: PlannedTensor) -> str:
    words = [spec.kind if spec.kind != "tensor" else "", spec.dtype, spec.shape is not None and shape_text(spec.shape)]
    return f" ({' '.join(word for word in words if word)})" if any(words) else ""


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, np.ndarray) for item in value)


def _array(name: str, value: Any, dtype: np.dtype[Any] | None, copy: bool) -> Array:
    if isinstance(value, ort.OrtValue):
        value = for_python(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise _wrong(f"The input {quoted(name)} is not a rectangular array.") from None
    if dtype is None or (array.dtype == dtype and dtype.kind != "O"):
        return array.copy() if copy else array
    converted = _converted(array, dtype, typed=hasattr(value, "dtype"))
    if converted is None:
        given = "None" if value is None else dtype_text(array.dtype)
        fix = "Give UTF-8 text." if dtype.kind == "O" else f'Convert it with .astype("{dtype.name}").'
        raise _wrong(f"The input {quoted(name)} is {given}, and the model takes {dtype_text(dtype)}. {fix}")
    return converted


def _converted(array: Array, dtype: np.dtype[Any], typed: bool) -> Array | None:
    """The array as `dtype`, or None. It converts only what couldn't have that type: a list, or an array from a file."""
    if dtype.kind == "O":
        return _strings(array)
    if array.dtype.newbyteorder() == dtype and not is_narrow(array.dtype):
        return array.astype(dtype)
    if is_narrow(dtype) and array.dtype == np.dtype((np.void, dtype.itemsize)):
        # numpy.savez writes an ml_dtypes array as raw bytes.
        return array.view(dtype).copy()
    if array.dtype.kind not in "biuf" or (typed and not is_narrow(dtype)):
        return None
    if typed and is_float(dtype) and array.dtype.kind != "f":
        # These may be bit patterns, not numbers.
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    return converted if is_float(dtype) or np.array_equal(converted.astype(array.dtype), array) else None


def _strings(array: Array) -> Array | None:
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
        "".join(items).encode()
    except (TypeError, UnicodeError):
        return None
    return np.array(items, object).reshape(array.shape)
