"""Weights that stay on disk: where they are, and how to read them."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import AttributeProto, GraphProto, ModelProto, SparseTensorProto, TensorProto, numpy_helper

from partita.basics.errors import InputError, quoted
from partita.modelgraph.onnx_model.dtypes import NAMES, byte_size
from partita.modelgraph.onnx_model.files.wire import LARGE, OWN_FILE, refer

LFS_POINTER = b"version https://git-lfs"
_CHUNK = 1 << 20


class Extent(NamedTuple):
    """A run of bytes in a file."""

    location: str
    offset: int
    length: int


def is_stored(tensor: TensorProto) -> bool:
    """Whether the tensor's data is on disk, and not in the message."""
    return tensor.data_location == TensorProto.EXTERNAL


def extent_of(tensor: TensorProto) -> Extent:
    """Return where a stored tensor's data is. `WeightStore.adopt` must have checked the tensor."""
    location, offset, length = (entry.value for entry in tensor.external_data)
    return Extent(location, int(offset), int(length))


def tensors_in(model: ModelProto) -> Iterator[TensorProto | SparseTensorProto]:
    """Yield the tensors in the model's initializers and attributes, at any depth."""
    yield from _tensors_in_graph(model.graph)
    for function in model.functions:
        yield from _tensors_in_attributes(function.attribute_proto)
        yield from _tensors_in_attributes(attribute for node in function.node for attribute in node.attribute)


def _tensors_in_graph(graph: GraphProto) -> Iterator[TensorProto | SparseTensorProto]:
    yield from graph.initializer
    yield from graph.sparse_initializer
    yield from _tensors_in_attributes(attribute for node in graph.node for attribute in node.attribute)


def _tensors_in_attributes(attributes: Iterable[AttributeProto]) -> Iterator[TensorProto | SparseTensorProto]:
    for attribute in attributes:
        for field, value in attribute.ListFields():
            if field.name in ("t", "sparse_tensor"):
                yield value
            elif field.name in ("tensors", "sparse_tensors"):
                yield from value
            elif field.name in ("g", "graphs"):
                for graph in [value] if field.name == "g" else value:
                    yield from _tensors_in_graph(graph)


class WeightStore:
    """The files that a model's weights are in: its own, and its external data."""

    def __init__(self, model: Path, follow_links: bool) -> None:
        self._model = model
        self._follow_links = follow_links
        self._paths = {OWN_FILE: model}
        self._states = {OWN_FILE: _state(model)}

    @property
    def data_files(self) -> dict[str, Path]:
        """The external data files, by their location in the model's folder."""
        return {location: path for location, path in sorted(self._paths.items()) if location != OWN_FILE}

    def adopt(self, tensor: TensorProto | SparseTensorProto) -> None:
        """Check a tensor's data against its shape. Small external data is read in: it may be a Reshape's shape."""
        if isinstance(tensor, SparseTensorProto):
            for part in (tensor.values, tensor.indices):
                self.adopt(part)
                if is_stored(part):
                    self.embed(part)
            return
        dims = tensor.dims[:]
        if tensor.data_type not in NAMES or min(dims, default=0) < 0:
            raise _damaged(f"Weight {quoted(str(tensor.name))} has an unknown element type or a negative size.")
        needed = byte_size(tensor.data_type, dims)
        if not is_stored(tensor) and (not tensor.HasField("raw_data") or len(tensor.raw_data) == needed):
            return
        name = quoted(str(tensor.name))
        if not is_stored(tensor):
            raise _damaged(f"Weight {name} has {len(tensor.raw_data):,} bytes, but its shape needs {needed:,}.")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
        except ValueError:
            raise _damaged(f"The external data of weight {name} has an offset or length that is no number.") from None
        if offset < 0 or length != needed or tensor.data_type == TensorProto.STRING:
            raise _damaged(f"Weight {name} has {length:,} bytes at offset {offset:,}, but its shape needs {needed:,}.")
        location = self._open(str(entries.get("location", "")), name)
        if offset + length > self._states[location][0]:
            raise self._too_short(location, name, offset + length)
        refer(tensor, location, offset, length)
        if length < LARGE:
            self.embed(tensor)

    def embed(self, tensor: TensorProto) -> None:
        """Read a stored tensor's data into it."""
        tensor.raw_data = b"".join(self.chunks(extent_of(tensor)))
        tensor.ClearField("data_location")
        del tensor.external_data[:]

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        if is_stored(tensor):
            data = b"".join(self.chunks(extent_of(tensor)))
            tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError):
            raise _damaged(f"The values of weight {quoted(str(tensor.name))} don't fit its shape.") from None

    def chunks(self, extent: Extent) -> Iterator[bytes]:
        path, end = self._paths[extent.location], extent.offset + extent.length
        try:
            with path.open("rb", buffering=0) as file:
                position = file.seek(extent.offset)
                while position < end:
                    chunk = file.read(min(_CHUNK, end - position))
                    if not chunk:
                        raise _changed(path)
                    position += len(chunk)
                    yield chunk
        except OSError as error:
            raise unreadable(path, error) from None

    def digest(self) -> str:
        """Return the model file's SHA-256. With external data, return the hash of all the files' hashes."""
        digests = {}
        for location, (size, _) in sorted(self._states.items()):
            digest = hashlib.sha256()
            for chunk in self.chunks(Extent(location, 0, size)):
                digest.update(chunk)
            digests[location] = digest.hexdigest()
        if len(digests) == 1:
            return digests[OWN_FILE]
        return hashlib.sha256("".join(digests.values()).encode()).hexdigest()

    def check_unchanged(self) -> None:
        for location, path in self._paths.items():
            if _state(path) != self._states[location]:
                raise _changed(path)

    def _open(self, written: str, weight: str) -> str:
        """Find an external data file, refuse one outside the model's folder, and return its location."""
        location = posixpath.normpath(written.replace("\\", "/"))
        if location in self._paths:
            return location
        about = f"Weight {weight} is in the external data file {quoted(written)}"
        if "\0" in location or PureWindowsPath(location).anchor or location.partition("/")[0] == "..":
            raise _outside(f"{about}, which is outside the model's folder.")
        # Bazel and the Hugging Face cache link every file. A link to the model alone leaves the data by its target.
        folders = [self._model.parent, *([self._model.resolve().parent] if self._follow_links else [])]
        path = next((folder / location for folder in folders if os.path.isfile(folder / location)), None)  # noqa: PTH113
        if path is None:
            message = f"{about}, which is missing. Put it beside the model, or upload it with the model."
            raise InputError("missing-external-data", message, "model")
        if not self._follow_links and path.resolve() != folders[0].resolve() / location:
            raise _outside(f"{about}, which is a symbolic link.")
        self._paths[location], self._states[location] = path, _state(path)
        return location

    def _too_short(self, location: str, weight: str, needed: int) -> InputError:
        size = self._states[location][0]
        if b"".join(self.chunks(Extent(location, 0, min(size, len(LFS_POINTER))))) == LFS_POINTER:
            return lfs_pointer(f"The external data file {quoted(location)}")
        message = (
            f"The external data file {quoted(location)} has {size:,} bytes, but weight {weight} ends at {needed:,}. "
            "It is truncated, or belongs to another model: copy it again."
        )
        return InputError("truncated-external-data", message, "model")


def _state(path: Path) -> tuple[int, int]:
    """Return the file's size and modification time, by which a change is noticed."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        message = f"The model {quoted(str(path))} is not a plain file. Give the path of an .onnx file."
        raise InputError("unreadable-file", message, "model")
    return status.st_size, status.st_mtime_ns


def unreadable(path: Path, error: OSError) -> InputError:
    message = f"Can't read the model file {quoted(str(path))}: {error.strerror}. Check the path."
    return InputError("unreadable-file", message, "model")


def lfs_pointer(subject: str) -> InputError:
    message = f"{subject} is a Git LFS pointer, not the data itself. Run `git lfs pull` to fetch it."
    return InputError("lfs-pointer", message, "model")


def _damaged(problem: str) -> InputError:
    return InputError("bad-model", f"{problem} Export the model again.", "model")


def _outside(problem: str) -> InputError:
    return InputError("external-data-outside", f"{problem} Save the model with its data beside it.", "model")


def _changed(path: Path) -> InputError:
    message = f"The file {quoted(path.name)} changed while it was being read. Try again once it is complete."
    return InputError("model-changed", message, "model")
