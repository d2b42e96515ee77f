"""Samples: the user's own inputs, each as the content of one .npz file. Every door and `verify` read them here."""

import base64
import hashlib
import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from partita.basics.errors import InputError, quoted
from partita.basics.quantities import size
from partita.basics.text_files import read_bytes
from partita.runtime.tensor_files import TensorFile, write_tensors

MAX_SAMPLES = 1000
MAX_SAMPLE_BYTES = 1 << 30
"""The limit on all samples together, before and after decompression."""
_FIELD = "samples"


class NamedBytes(NamedTuple):
    """A file that was read or uploaded, and is not checked yet. Its name may be empty."""

    name: str
    content: bytes


@dataclass(frozen=True)
class SampleFile:
    """One feed. Two are equal if their arrays are, whatever their files' names and compression."""

    name: str = field(compare=False)
    """The file's name. A sample that came without one is called by its position: "number 2"."""
    content: bytes = field(compare=False, repr=False)
    digest: str

    def read(self, names: Collection[str]) -> dict[str, Any]:
        """The values by name, for a model with these inputs."""
        return _tensor_file(self.name, self.content).values(names)

    def to_json(self) -> dict[str, str]:
        return {"name": self.name, "base64": base64.b64encode(self.content).decode()}

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Turns an error about a feed into one about this sample."""
        try:
            yield
        except InputError as error:
            if error.code != "bad-input":
                raise
            raise _bad(f"The sample {quoted(self.name)} doesn't fit the model. {error.message}") from None


def files_at(path: Path) -> list[NamedBytes]:
    """The file at `path`, or those in that folder in order of name. Hidden ones, which systems add, are skipped."""
    paths = sorted(each for each in path.iterdir() if not each.name.startswith(".")) if path.is_dir() else [path]
    if not paths:
        raise _bad(f"The samples folder {quoted(str(path))} is empty. Put an .npz file there for each feed.")
    for each in paths:
        if each != path and (each.suffix.lower() != ".npz" or not each.is_file()):
            raise _bad(f"The samples folder holds {quoted(str(each))}, which is not an .npz file. Move it elsewhere.")
    _check_limits(len(paths), sum(each.stat().st_size for each in paths if each.is_file()))
    return [NamedBytes(str(each), read_bytes(each, _FIELD, MAX_SAMPLE_BYTES)) for each in paths]


def parse_samples(given: Sequence[Any]) -> list[SampleFile]:
    """Checks all that needs no model. Each is a file's content, the JSON of a `SampleFile`, or a dict of arrays."""
    _check_limits(len(given), 0)
    samples, total = [], 0
    for number, each in enumerate(given, 1):
        name, content = _as_file(each, f"number {number}")
        file = _tensor_file(name, content)
        total += max(len(content), file.unpacked_bytes())
        _check_limits(number, total)
        samples.append(SampleFile(name, content, _checked_digest(name, file)))
    return samples


def _tensor_file(name: str, content: bytes) -> TensorFile:
    return TensorFile(io.BytesIO(content), name, _FIELD)


def _as_file(given: Any, position: str) -> NamedBytes:
    if isinstance(given, NamedBytes) and given.name:
        return given
    if isinstance(given, NamedBytes) and given.content.startswith(b"PK"):
        return given._replace(name=position)
    if not isinstance(given, Mapping):
        message = f"Sample {position} is not an .npz file, and the server reads no path. Send the file's content."
        raise InputError("file-expected", f"{message} With curl: -F samples=@FILE.npz.", _FIELD)
    try:
        if isinstance(given.get("base64"), str):
            return NamedBytes(str(given.get("name") or position), base64.b64decode(given["base64"], validate=True))
        file = io.BytesIO()
        write_tensors(file, {name: _as_value(value) for name, value in given.items()})
    except (TypeError, ValueError, RuntimeError):
        raise _bad(f"Sample {position} should be a dict of rectangular arrays, or an .npz file in base64.") from None
    return NamedBytes(position, file.getvalue())


def _as_value(given: Any) -> Any:
    """A value as `write_tensors` takes it. Python's own floats have no width, and most models take float32."""
    if given is None or isinstance(given, dict):
        return given
    if isinstance(given, list | tuple) and all(isinstance(item, np.ndarray | dict) for item in given):
        return list(given)
    array = np.asarray(given)
    return array.astype(np.float32) if array.dtype.kind == "f" and not hasattr(given, "dtype") else array


def _checked_digest(name: str, file: TensorFile) -> str:
    digest = hashlib.sha256()
    for key, array in sorted(file.arrays().items()):
        if array.dtype.kind in "fc" and np.isnan(array).any():
            message = f"The sample {quoted(name)} has NaN in {quoted(key)}, so no error can be measured on it."
            raise _bad(f"{message} Correct it, or leave it out.")
        digest.update(repr((key, array.dtype.str, array.shape)).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _check_limits(count: int, total_bytes: int) -> None:
    if count > MAX_SAMPLES:
        message = f"There are {count:,} samples, and the limit is {MAX_SAMPLES:,}. A few varied ones are enough."
        raise InputError("too-large", message, _FIELD)
    if total_bytes > MAX_SAMPLE_BYTES:
        message = f"The samples hold over {size(MAX_SAMPLE_BYTES)} in all. Give fewer or smaller ones."
        raise InputError("too-large", message, _FIELD)


def _bad(message: str) -> InputError:
    return InputError("bad-samples", message, _FIELD)
