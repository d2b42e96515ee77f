"""The model as it was before it was cut: the reference for `verify`, `bench` and `profile`."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from partita.basics.errors import InputError, listed
from partita.execution.loaded_piece import load_fault
from partita.feeds.reference import Reference
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.planning.plan import Plan
from partita.runtime.made_up_inputs import DeclaredInput
from partita.runtime.reference import ReferenceModel, SessionError
from partita.runtime.runtime_settings import Runtime


class WholeModel(Reference):
    def __init__(
        self,
        file: EditableModel,
        plan: Plan,
        runtime: Runtime,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        adjust: Callable[[Any], None] | None = None,
        alone: bool = False,
        tables: Mapping[str, int] | None = None,
    ) -> None:
        """`tables` has the number of rows of the table that an input's ids are for."""
        _check_same_inputs_and_outputs(file, plan)
        try:
            self.model = ReferenceModel(partial(file.open, runtime, custom_ops, adjust, alone))
        except SessionError as error:
            message = f"onnxruntime can't load the whole model: {load_fault(error)}"
            raise InputError("bad-model", message, "model") from None
        inputs = [DeclaredInput(each.name, each.type, each.shape) for each in self.model.runner.session.get_inputs()]
        super().__init__(plan, self.model.run, inputs, tables or {})


def _check_same_inputs_and_outputs(file: EditableModel, plan: Plan) -> None:
    graph = file.proto.graph
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = {each.name for each in graph.input} - weights
    unshared = (inputs ^ set(plan.inputs)) | (set(plan.outputs) - {each.name for each in graph.output})
    if unshared:
        message = (
            f"The bundle is not of this model: only one of them has the input or output {listed(sorted(unshared))}. "
            "Give the model that was partitioned."
        )
        raise InputError("wrong-model", message, "model")
