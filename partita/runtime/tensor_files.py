"""Inputs and outputs as .npz files, with nothing pickled.

A sequence's items are `NAME[0]`, `NAME[1]` and so on, and an empty one is `NAME[]`. A map is `NAME.keys()` and
`NAME.values()`. An empty optional is absent. Types that NumPy lacks are written as float32 or int8, without loss.
"""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from partita.basics.errors import InputError, printable, quoted
from partita.basics.zip_faults import ZIP_FAULTS
from partita.runtime.values import Array, is_float, is_narrow

_ITEM = re.compile(r"(.*)\[(\d{0,9})\]", re.DOTALL)
_KEYS, _VALUES = ".keys()", ".values()"
_HOW = "Write it with numpy.savez(file, NAME=array)."


@dataclass(frozen=True)
class TensorFile:
    source: Path | IO[bytes]
    name: str
    field: str
    """The option that gave it: "inputs" or "samples"."""

    def values(self, names: Collection[str] = ()) -> dict[str, Any]:
        """The values by name. One of `names` is never taken for a part of a sequence or map."""
        arrays = self.arrays()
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
                problem = f"must number the items of {quoted(name)} from 0, with no gap and no array of that name."
                raise self._bad(problem)
            values[name] = [items[position] for position in range(len(items))]
        return values

    def arrays(self) -> dict[str, Array]:
        with self._opened() as archive:
            return {name.removesuffix(".npy"): self._read_array(archive, name) for name in archive.namelist()}

    def unpacked_bytes(self) -> int:
        """The most that reading unpacks, since `zipfile` ends each entry at the size that it declares."""
        with self._opened() as archive:
            return sum(archive.getinfo(name).file_size for name in archive.namelist())

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.source) as archive:
                yield archive
        except OSError as error:
            cause = error.strerror or error
            message = f"Can't read the {self.field} file {quoted(self.name)}: {cause}. Check the path."
            raise InputError("unreadable-file", message, self.field) from None
        except ZIP_FAULTS:
            is_npy = self.name.lower().endswith(".npy")
            what = "holds one array without a name" if is_npy else "is not a whole .npz file"
            raise self._bad(f"{what}. {_HOW}") from None

    def _read_array(self, archive: zipfile.ZipFile, name: str) -> Array:
        # Python unpacks the other methods' blocks whole, whatever size the entry declares.
        if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self._bad(f"is compressed in a way that NumPy doesn't write. {_HOW}")
        try:
            with archive.open(name) as entry:
                return np.lib.format.read_array(entry, allow_pickle=False)
        except Exception as error:
            # NumPy reads the header with Python's own parser, which can raise nearly anything.
            if "allow_pickle" in str(error):
                problem = "holds pickled objects, which could run code. Save numbers, or text with .astype(str)."
            else:
                problem = f"can't be read ({printable(str(error)[:120])}). {_HOW}"
            raise self._bad(f"has an entry {quoted(name.removesuffix('.npy'))} that {problem}") from None

    def _bad(self, problem: str) -> InputError:
        return InputError(f"bad-{self.field}-file", f"The {self.field} file {quoted(self.name)} {problem}", self.field)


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
