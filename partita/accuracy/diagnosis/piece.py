"""A piece to diagnose, and the device that runs it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.runtime.provider_process import ProviderProcess
from partita.runtime.reference import ReferenceModel
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import reuse_no_buffers

Values: TypeAlias = Mapping[str, Any]
"""Tensors by name."""
RunOnce: TypeAlias = Callable[[EditableModel, Values], dict[str, Any]]
"""Loads a model and runs it on a feed. It raises `SessionError` if either fails."""
Libraries: TypeAlias = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Piece:
    file: Path
    device: RunOnce | None = None
    """Without one, the piece is taken to be right, and only carries the errors of those before it."""
    computes_in: Sequence[str] = ()
    reference: Callable[[], EditableModel] | None = None
    """Opens the model that says what is right, where the file is in doubt. It takes the file's place on the CPU."""
    custom_ops: Libraries = ()

    def open_file(self) -> EditableModel:
        return _seeded(EditableModel(self.file))

    def open_reference(self) -> EditableModel:
        return _seeded(self.reference()) if self.reference else self.open_file()

    def on_cpu(self, model: EditableModel) -> ReferenceModel:
        """A session without optimization, in which sizes may change from run to run."""
        return ReferenceModel(partial(model.open, Runtime(fuser="none"), self.custom_ops, reuse_no_buffers))


@dataclass(frozen=True)
class ProviderDevice:
    """The `RunOnce` of a provider in its child process."""

    process: ProviderProcess
    runtime: Runtime
    custom_ops: Libraries = ()

    def __call__(self, model: EditableModel, feed: Values) -> dict[str, Any]:
        data = model.proto.SerializeToString()
        with self.process.session(self.runtime, data, model.data_folder, self.custom_ops) as run:
            return run(feed)


def inputs_of(model: EditableModel, values: Values) -> dict[str, Any]:
    """Those of the values that the model takes."""
    return {each.name: values[each.name] for each in model.proto.graph.input if each.name in values}


def run_on(session: ReferenceModel, values: Values) -> dict[str, Any]:
    """Runs a session on those of the values that it takes."""
    return session.run({each.name: values[each.name] for each in session.runner.session.get_inputs()})


def _seeded(model: EditableModel) -> EditableModel:
    model.seed()
    return model
