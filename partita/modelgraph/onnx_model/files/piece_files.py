"""Writes pieces, copying their large weights from the model's files as a stream."""

import hashlib
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from onnx import GraphProto, ModelProto, StringStringEntryProto, TensorProto

from partita.basics.errors import InputError, quoted
from partita.basics.progress import Progress
from partita.basics.quantities import size
from partita.modelgraph.model import Written
from partita.modelgraph.onnx_model.files import wire
from partita.modelgraph.onnx_model.files.weight_store import Extent, WeightStore, extent_of, is_stored, tensors_in

LARGE_PIECE = 256 << 20
"""A piece with more bytes of weights keeps them in a data file, which onnxruntime maps and needn't parse."""
ALIGNMENT = 4096
"""Weights in data files start at a multiple of this, the usual page size, so that they can be mapped."""
_THREADS = 4
"""How many files are hashed and written at once. More would use more cores, and make the disk seek more."""
_COREML_KEY = "COREML_CACHE_KEY"
_KEY_DIGITS = 32
"""The length of a piece's content key. It becomes part of the paths in a provider's cache, which Windows limits."""

Part: TypeAlias = Extent | bytes
"""A run of a file's bytes: on disk, or in memory."""


@dataclass(frozen=True)
class _Ending:
    """A piece's last fields, which hold a hash of all its other bytes and of its data files.

    TensorRT names a cached engine after the graph, and Core ML after a key in the metadata. Neither looks at weights.
    """

    graph_name: str
    has_coreml_key: bool

    @classmethod
    def taken_from(cls, model: ModelProto) -> "_Ending":
        """Remove those fields from the model."""
        others = [entry for entry in model.metadata_props if entry.key != _COREML_KEY]
        ending = cls(model.graph.name, len(others) < len(model.metadata_props))
        model.graph.ClearField("name")
        del model.metadata_props[:]
        model.metadata_props.extend(others)
        return ending

    def in_graph(self, key: str) -> bytes:
        return bytes(GraphProto(name=f"{self.graph_name}_{key}").SerializeToString())

    def with_key(self, key: str) -> bytes:
        metadata = [StringStringEntryProto(key=_COREML_KEY, value=key)] if self.has_coreml_key else []
        return self.in_graph(key) + bytes(ModelProto(metadata_props=metadata).SerializeToString())


def write_models(
    models: Mapping[str, ModelProto],
    store: WeightStore,
    chunks: Callable[[Extent], Iterator[bytes]],
    folder: Path,
    progress: Progress,
    prefix: str = "",
) -> Written:
    """Write each model under its file name. The models are emptied on the way.

    `chunks` reads a weight's data, whether that is in the model's files or was computed. `prefix` starts the names
    of the data files that models share.
    """
    weights = {name: [part for _, part in _large_weights(model)] for name, model in models.items()}
    files, places = _lay_out_data(weights, prefix)
    data_files = {
        name: tuple(sorted({places[p].location for p in parts if p in places})) for name, parts in weights.items()
    }
    endings = {name: _Ending.taken_from(model) for name, model in models.items()}
    files |= {name: _parts(model, store, places, endings[name]) for name, model in models.items()}
    total = sum(_length(part) for parts in files.values() for part in parts)
    check_space(folder, total)
    copied = dict.fromkeys(files, 0)
    stop = threading.Event()
    futures: dict[str, Future[str]] = {}

    def write(name: str) -> str:
        digest = hashlib.sha256()
        with (folder / name).open("wb") as file:
            for chunk in chain.from_iterable(chunks(p) if isinstance(p, Extent) else [p] for p in files[name]):
                if stop.is_set():
                    break
                digest.update(chunk)
                copied[name] += file.write(chunk)
            if name in endings:
                content = "".join([digest.hexdigest(), *(futures[data].result() for data in data_files[name])])
                ending = endings[name].with_key(hashlib.sha256(content.encode()).hexdigest()[:_KEY_DIGITS])
                digest.update(ending)
                file.write(ending)
        return digest.hexdigest()

    # Hashing and copying release the interpreter's lock. Data files go first, since pieces wait for their hashes, and
    # then the largest pieces, so that threads end together.
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for name in sorted(files, key=lambda name: (name in models, -sum(map(_length, files[name])))):
                futures[name] = pool.submit(write, name)
            pending = set(futures.values())
            while pending:
                progress("writing", sum(copied.values()) / total)
                done, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
        finally:
            stop.set()
    store.check_unchanged()
    return Written({name: futures[name].result() for name in sorted(files)}, data_files)


def _length(part: Part) -> int:
    return part.length if isinstance(part, Extent) else len(part)


def _large_weights(model: ModelProto) -> Iterator[tuple[TensorProto, Part]]:
    for tensor in tensors_in(model):
        if not isinstance(tensor, TensorProto):
            continue
        if is_stored(tensor):
            yield tensor, extent_of(tensor)
        elif len(data := tensor.raw_data) >= wire.LARGE:
            yield tensor, data


def _lay_out_data(
    weights: Mapping[str, Sequence[Part]], prefix: str
) -> tuple[dict[str, list[Part]], dict[Part, Extent]]:
    """Decide which weights go to data files. Return each file's parts, and each weight's place.

    Weights that pieces share go to one file for each set of readers. A large piece's other weights go to its own file.
    """
    readers: dict[Part, dict[str, None]] = {}
    for name, parts in weights.items():
        for part in parts:
            readers.setdefault(part, {})[name] = None
    large = {name for name, parts in weights.items() if sum(map(_length, parts)) > LARGE_PIECE}
    files: dict[str, list[Part]] = {}
    ends: dict[str, int] = {}
    shared: dict[tuple[str, ...], str] = {}
    places: dict[Part, Extent] = {}
    for part, names in readers.items():
        first, *others = names
        if others:
            file = shared.setdefault(tuple(names), f"{prefix}shared_{len(shared):03}.data")
        elif first in large:
            file = f"{first}.data"
        else:
            continue
        padding = -ends.get(file, 0) % ALIGNMENT
        places[part] = Extent(file, ends.get(file, 0) + padding, _length(part))
        ends[file] = places[part].offset + _length(part)
        files.setdefault(file, []).extend((bytes(padding), part))
    return files, places


def _parts(model: ModelProto, store: WeightStore, places: Mapping[Part, Extent], ending: _Ending) -> list[Part]:
    """Return a piece's file up to its ending. Protobuf takes fields in any order, so streamed weights can come late."""
    initializers: list[Part] = []
    for position in reversed(range(len(model.graph.initializer))):
        tensor = model.graph.initializer[position]
        if is_stored(tensor) and (extent := extent_of(tensor)) not in places:
            head = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims).SerializeToString()
            head += wire.field_header(wire.RAW_DATA_FIELD, extent.length)
            initializers += [extent, wire.field_header(wire.INITIALIZER_FIELD, len(head) + extent.length) + head]
            del model.graph.initializer[position]
    for tensor, part in _large_weights(model):
        if part in places:
            wire.refer(tensor, *places[part])
        elif is_stored(tensor):
            store.embed(tensor)
    graph = model.graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    length = len(graph) + sum(map(_length, initializers)) + len(ending.in_graph("0" * _KEY_DIGITS))
    header = wire.field_header(wire.GRAPH_FIELD, length)
    return [model.SerializeToString(deterministic=True), header, graph, *reversed(initializers)]


def check_space(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    # Some network and FUSE file systems report no size at all.
    if usage.total and needed > usage.free:
        message = (
            f"The bundle needs {size(needed)}, but the disk that holds {quoted(str(folder.parent))} "
            f"has {size(usage.free)} free. Free some space, or write it elsewhere."
        )
        raise InputError("disk-full", message, "out")
