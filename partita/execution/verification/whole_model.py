"""The model as it was before it was cut: the reference for `verify`, `bench` and `profile`."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onnx import helper

from partita.basics.errors import InputError, listed, quoted
from partita.execution.loaded_piece import load_fault
from partita.feeds.cache_steps import token_counts
from partita.feeds.checker import input_specs
from partita.feeds.original_form import original_form
from partita.feeds.part_feeds import computed_inputs, plan_before
from partita.feeds.reference import Reference
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dependencies import table_rows
from partita.modelgraph.onnx_model.dtypes import CODES
from partita.modelgraph.onnx_model.editable_model import EditableModel, keep_only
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
        before: Reference | None = None,
    ) -> None:
        """`tables` has the number of rows of the table that an input's ids are for."""
        fits_cache = _feed_check(file, plan.cache) if plan.cache else None
        plan = original_form(plan)
        _check_same_inputs_and_outputs(file, plan)
        try:
            self.model = ReferenceModel(partial(file.open, runtime, custom_ops, adjust, alone))
        except SessionError as error:
            message = f"onnxruntime can't load the whole model: {load_fault(error)}"
            raise InputError("bad-model", message, "model") from None
        inputs = [DeclaredInput(each.name, each.type, each.shape) for each in self.model.runner.session.get_inputs()]
        super().__init__(plan, self.model.run, inputs, tables or {}, before, fits_cache)


def _feed_check(file: EditableModel, cache: FixedCache) -> Callable[[Mapping[str, Any]], None]:
    """A function that refuses a feed on which the model and its fixed cache can't be compared."""
    only_counts_ones = not cache.adds_mask and any(node.op_type == "GroupQueryAttention" for node in file.nodes())

    def check(feed: Mapping[str, Any]) -> None:
        token_counts(cache, feed)
        if only_counts_ones and not feed[cache.mask].all():
            message = (
                f"The model's GroupQueryAttention only counts the ones in {quoted(cache.mask)}, and writes over the "
                "padding's rows, so its cache can't be compared with the bundle's. Give inputs without padding."
            )
            raise InputError("bad-input", message, "inputs")

    return check


def planned_model(path: Path, plan: Plan) -> EditableModel:
    """The user's model, or the part of it that the plan is for."""
    file = EditableModel(path)
    if plan.part:
        _cut(file, original_form(plan), plan.outputs)
    return file


def model_before(path: Path, plan: Plan, custom_ops: Sequence[str | os.PathLike[str]]) -> WholeModel | None:
    """What computes the start tensors of a part. None if there are none, or if onnxruntime can't load it."""
    plan = original_form(plan)
    if not (start := computed_inputs(plan)):
        return None
    file, own = EditableModel(path), plan_before(plan).model_copy(update={"outputs": start})
    file.seed()
    integers = [each.name for each in own.tensors if "int" in (each.dtype or "")]
    tables = table_rows(ir.read_body(file.proto.graph), integers)
    try:
        _cut(file, own, start)
        return WholeModel(file, own, Runtime(fuser="none"), custom_ops, tables=tables)
    except InputError:
        # It may have been cut off for just that reason.
        return None


def _cut(file: EditableModel, plan: Plan, outputs: Sequence[str]) -> None:
    """Leaves the model only what computes `outputs` from the plan's inputs."""
    graph = file.proto.graph
    known = {each.name for each in graph.input} | {name for node in graph.node for name in node.output}
    if unknown := {*plan.inputs, *outputs} - known:
        raise _not_of_this_model(unknown)
    inputs = [
        helper.make_tensor_value_info(
            name, CODES.get(spec.dtype or "", 0), spec.shape and [_number(size) for size in spec.shape]
        )
        for name, spec in input_specs(plan).items()
    ]
    keep_only(file.proto, outputs, inputs)


def _number(size: int | str | None) -> int | None:
    return size if isinstance(size, int) else None


def _check_same_inputs_and_outputs(file: EditableModel, plan: Plan) -> None:
    graph = file.proto.graph
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = {each.name for each in graph.input} - weights
    unshared = (inputs ^ set(plan.inputs)) | (set(plan.outputs) - {each.name for each in graph.output})
    if unshared:
        raise _not_of_this_model(unshared)


def _not_of_this_model(unshared: set[str]) -> InputError:
    message = (
        f"The bundle is not of this model: only one of them has the input or output {listed(sorted(unshared))}. "
        "Give the model that was partitioned."
    )
    return InputError("wrong-model", message, "model")
