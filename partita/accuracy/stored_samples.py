"""Keeps samples and their reference outputs out of memory, where they are too large for it."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator

from partita.feeds.reference import Sample


class SampleStore:
    """Up to `max_bytes` it is in memory, and beyond that in a temporary file without a name."""

    def __init__(self, max_bytes: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_bytes)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, sample: Sample) -> int:
        """Store a sample, and return its place."""
        place = self._file.seek(0, os.SEEK_END)
        pickle.dump(sample, self._file, protocol=5)
        return place

    def read(self, place: int) -> Sample:
        self._file.seek(place)
        sample: Sample = pickle.load(self._file)
        return sample


class StoredSteps:
    """The steps of one sequence, each of which is read when it is asked for."""

    def __init__(self, store: SampleStore) -> None:
        self._store = store
        self._places: list[int] = []

    def append(self, sample: Sample) -> None:
        self._places.append(self._store.add(sample))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, step: int) -> Sample:
        return self._store.read(self._places[step])

    def __iter__(self) -> Iterator[Sample]:
        return map(self._store.read, self._places)
