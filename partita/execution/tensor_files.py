"""Inputs and outputs as .npz files, with nothing pickled.

A sequence's items are `NAME[0]`, `NAME[1]` and so on, and an empty one is `NAME[]`. A map is `NAME.keys()` and
`NAME.values()`. An empty optional is absent. Types that NumPy lacks are written as float32 or int8, without loss.
"""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from partita.basics.errors import InputError, printable, quoted
from partita.bundles.bundle import ZIP_FAULTS
from partita.runtime.values import Array, is_float, is_narrow

_ITEM = re.compile(r"(.*)\[(\d{0,9})\]", re.DOTALL)
_KEYS, _VALUES = ".keys()", ".values()"
_HOW = "Write it with numpy.savez(file, NAME=array)."


def read_tensors(path: Path, names: Collection[str] = ()) -> dict[str, Any]:
    """The file's values by name. One of `names` is never taken for a part of a sequence or map."""
    arrays = _read_arrays(path)
    values: dict[str, Any] = {}
    for key, array in arrays.items():
        stem = key.removesuffix(_KEYS).removesuffix(_VALUES)
        if key in names or stem + _KEYS not in arrays or stem + _VALUES not in arrays:
            values[key] = array
        else:
            values[stem] = dict(zip(arrays[stem + _KEYS].tolist(), arrays[stem + _VALUES].tolist(), strict=False))
    sequences: dict[str, dict[int, Any]] = {}
    for key in [key for key in values if key not in names]:
        if match := _ITEM.fullmatch(key):
            items, item = sequences.setdefault(match[1], {}), values.pop(key)
            if match[2]:
                items[int(match[2])] = item
    for name, items in sequences.items():
        if name in values or sorted(items) != list(range(len(items))):
            raise _bad(path, f"must number the items of {quoted(name)} from 0, with no gap and no array of that name.")
        values[name] = [items[position] for position in range(len(items))]
    return values


def write_tensors(file: IO[bytes], values: Mapping[str, Any]) -> None:
    # numpy.savez takes names as keywords, so it can't write one called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in values.items():
            for key, array in _flattened(name, value):
                with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, list):
        if not value:
            yield f"{name}[]", np.empty(0)
        for position, item in enumerate(value):
            yield from _flattened(f"{name}[{position}]", item)
    elif isinstance(value, dict):
        yield name + _KEYS, np.array(list(value))
        yield name + _VALUES, np.array(list(value.values()))
    elif value is not None and is_narrow(value.dtype):
        yield name, value.astype(np.float32 if is_float(value.dtype) else np.int8)
    elif value is not None:
        yield name, value.astype(str) if value.dtype == object else value


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): _read_array(path, archive, name) for name in archive.namelist()}
    except OSError as error:
        message = f"Can't read the inputs file {quoted(str(path))}: {error.strerror or error}. Check the path."
        raise InputError("unreadable-file", message, "inputs") from None
    except ZIP_FAULTS:
        what = "holds one array without a name" if path.suffix.lower() == ".npy" else "is not a whole .npz file"
        raise _bad(path, f"{what}. {_HOW}") from None


def _read_array(path: Path, archive: zipfile.ZipFile, name: str) -> Array:
    try:
        with archive.open(name) as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)
    except Exception as error:
        # NumPy reads the header with Python's own parser, which can raise nearly anything.
        if "allow_pickle" in str(error):
            problem = "holds pickled objects, which could run code. Save numbers, or text with .astype(str)."
        else:
            problem = f"can't be read ({printable(str(error)[:120])}). {_HOW}"
        raise _bad(path, f"has an entry {quoted(name.removesuffix('.npy'))} that {problem}") from None


def _bad(path: Path, problem: str) -> InputError:
    return InputError("bad-inputs-file", f"The inputs file {quoted(str(path))} {problem}", "inputs")
