"""Applies `--shape`, `--dim` and `--value` to a model's inputs."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.modelgraph.input_options import InputOptions
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.diagnoses import shape_text
from partita.modelgraph.onnx_model.dtypes import FLOATS, INTEGERS, NAMES
from partita.modelgraph.onnx_model.shapes.symbolic import Size, Symbolic, symbol
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, Shape, TensorInfo, from_type
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.modelgraph.size_formulas import exact_size, names_in

# Exporters write these for any dynamic size, so two of them need not be equal.
_ANONYMOUS = re.compile(r"\s*(\?+|\*|-?\d*|none|null|unk|unknown|dynamic)\s*", re.IGNORECASE)


def fix_inputs(model: TypedModel) -> TypedModel:
    """Fix the input sizes and values that the user gave, and make a symbol of each named size that stays open.

    A named size that one input's shape fixes is fixed in the other inputs too, unless two shapes disagree on it.

    Requires: nothing. It must run before any pass that asks for shapes.
    Ensures: `input_infos` has every input, and an input with a fixed value is also a constant.
    """
    main, given = model.graph, _settings(model)
    infos = _declared_inputs(main)
    names = list(dict.fromkeys(str(s) for info in infos.values() for s in info.shape or () if isinstance(s, Symbolic)))
    _fix_unnamed(infos, given["dim"], _dimension_names(main))
    values = {name: _tensor(name, _input(model, infos, name, "value"), v) for name, v in given["value"].items()}
    shapes = {name: (shape, "shape") for name, shape in given["shape"].items()}
    for name, tensor in values.items():
        if shapes.setdefault(name, (tuple(tensor.dims), "value"))[0] != tuple(tensor.dims):
            raise InputError(
                "bad-value", f"The value and the shape given for {quoted(name)} differ. Remove one.", "value"
            )
    sizes = _implied_sizes(model, infos, shapes) | dict(given["dim"])
    sizes = _computed_sizes(names, sizes) | sizes
    for name, info in infos.items():
        if name in shapes:
            infos[name] = info._replace(shape=shapes[name][0])
        elif info.shape:
            fixed_shape = tuple(sizes.get(str(s), s) if isinstance(s, Symbolic) else s for s in info.shape)
            infos[name] = info._replace(shape=fixed_shape)
    return replace(model, graph=replace(main, constants=main.constants | values), input_infos=infos)


def _settings(model: TypedModel) -> InputOptions:
    """Return the user's settings. Those that may be for a start tensor wait until `cut_part` has made it an input."""
    given, inputs = model.options.inputs, {*model.graph.inputs, *model.frozen_inputs}
    if not given["start"] or model.surroundings:
        return given
    dimensions = _dimension_names(model.graph)
    own: InputOptions = given | {
        "shape": {name: shape for name, shape in given["shape"].items() if name in inputs},
        "value": {name: value for name, value in given["value"].items() if name in inputs},
        "dim": {name: size for name, size in given["dim"].items() if name in dimensions},
    }
    return own


def _dimension_names(main: ir.Graph) -> list[str]:
    """Return all that `--dim` takes: the inputs' named sizes, their variables, and "input[axis]" for the others."""
    shapes = {name: info.shape or () for name, info in _declared_inputs(main).items()}
    named = (str(size) for shape in shapes.values() for size in shape if isinstance(size, Symbolic))
    unnamed = (f"{name}[{axis}]" for name, shape in shapes.items() for axis, size in enumerate(shape) if size is None)
    return list(dict.fromkeys([*(each for name in named for each in names_in(name)), *unnamed]))


def _declared_inputs(main: ir.Graph) -> dict[str, TensorInfo]:
    """Read the inputs' types. Each named axis gets a symbol of its own, numbered apart from those of inference."""
    numbers = itertools.count(-1, -1)

    def named(name: str) -> Size:
        return None if _ANONYMOUS.fullmatch(name) else symbol(name, True, next(numbers))

    infos = {name: from_type(main.declared[name], named) if name in main.declared else UNKNOWN for name in main.inputs}
    for name, info in infos.items():
        if not info.is_typed or (not info.container and info.dtype not in NAMES):
            message = f"Model input {quoted(name)} has no element type that ONNX knows. Export the model again."
            raise InputError("bad-model", message, "model")
    return infos


def _implied_sizes(
    model: TypedModel, infos: Mapping[str, TensorInfo], shapes: Mapping[str, tuple[tuple[int, ...], str]]
) -> dict[str, int]:
    """Check the given shapes, and return the named sizes that they agree on. Each shape comes with its option."""
    implied: dict[str, set[int]] = {}
    for name, (shape, field) in shapes.items():
        declared = _input(model, infos, name, field).shape
        _check_shape(name, shape, declared, model.options.inputs["dim"], field)
        for size, fixed in zip(declared or (), shape, strict=False):
            if isinstance(size, Symbolic):
                implied.setdefault(str(size), set()).add(fixed)
    return {name: min(found) for name, found in implied.items() if len(found) == 1}


def _fix_unnamed(infos: dict[str, TensorInfo], dims: Mapping[str, int], names: list[str]) -> None:
    """Apply the `dims` that are written "input[axis]". Any other must be among `names`."""
    unnamed = {
        f"{name}[{axis}]": (name, axis)
        for name, info in infos.items()
        for axis, size in enumerate(info.shape or ())
        if size is None
    }
    for label, fixed in dims.items():
        if label in unnamed:
            name, axis = unnamed[label]
            before = infos[name].shape or ()
            infos[name] = infos[name]._replace(shape=(*before[:axis], fixed, *before[axis + 1 :]))
        elif label not in names:
            raise _unknown_name_error(label, "dimension", names, "dim")


def _computed_sizes(names: Iterable[str], sizes: Mapping[str, int]) -> dict[str, int]:
    """Work out the dimensions that are named like "past + new" or "2*s0", where all their variables are fixed."""
    computed = {name: size for name in names if name not in sizes and (size := exact_size(name, sizes)) is not None}
    for name, size in computed.items():
        if size < 0:
            message = f"The sizes given make the dimension {quoted(name)} {size:,}. Give sizes that the model accepts."
            raise InputError("bad-dim", message, "dim")
    return computed


def _input(model: ir.Model, infos: Mapping[str, TensorInfo], name: str, field: str) -> TensorInfo:
    """Return the input that a setting names, or raise the error that says why it can't be set."""
    if name in model.frozen_inputs:
        message = f"Input {quoted(name)} has an initializer, so it is frozen as a weight. Remove its {field} setting."
        raise InputError(f"bad-{field}", message, field)
    if name not in infos:
        raise _unknown_name_error(name, "input", list(infos), field)
    if infos[name].container:
        raise InputError(f"bad-{field}", f"Input {quoted(name)} is not a tensor. Remove its {field} setting.", field)
    return infos[name]


def _unknown_name_error(name: str, what: str, known: list[str], field: str) -> InputError:
    hint = did_you_mean(name, known) or (
        f" It has {listed(known, 10)}." if known else " It has none: remove the setting."
    )
    return InputError(f"bad-{field}", f"The model has no {what} named {quoted(name)}.{hint}", field)


def _check_shape(
    name: str, shape: tuple[int, ...], declared: Shape | None, dims: Mapping[str, int], field: str
) -> None:
    if declared is None:
        return
    wanted = [dims.get(str(size), size) if isinstance(size, Symbolic) else size for size in declared]
    if len(shape) != len(wanted):
        problem = f"it has rank {len(wanted)}, not {len(shape)}"
    else:
        axis = next((axis for axis, size in enumerate(wanted) if isinstance(size, int) and size != shape[axis]), None)
        if axis is None:
            return
        problem = f"axis {axis} is fixed at {wanted[axis]}"
    message = (
        f"The {field} given for input {quoted(name)} is {shape_text(shape)}, but {problem}. "
        f"Give one that fits {quoted(shape_text(wanted))}."
    )
    raise InputError(f"bad-{field}", message, field)


def _tensor(name: str, info: TensorInfo, value: Any) -> TensorProto:
    """Convert a value from JSON to the input's type, and refuse one that doesn't fit that type."""
    dtype = helper.tensor_dtype_to_np_dtype(info.dtype)
    kinds = "U" if info.dtype == TensorProto.STRING else "iuf" if info.dtype in FLOATS else "biuf"
    try:
        written = np.array(value)
        if written.size and written.dtype.kind not in kinds:
            raise ValueError
        with np.errstate(all="ignore"):
            array = written.astype(dtype)
        if info.dtype in INTEGERS or info.dtype == TensorProto.BOOL:
            fits = np.array_equal(array, written)
        else:
            fits = info.dtype == TensorProto.STRING or bool(np.isfinite(array).all())
        if not fits:
            raise ValueError
    except (ValueError, OverflowError, TypeError):
        message = (
            f"The value given for input {quoted(name)} doesn't fit its type, {NAMES[info.dtype]}. "
            "Write one value of that type, or lists of them of equal length."
        )
        raise InputError("bad-value", message, "value") from None
    if array.ndim == 0 and info.shape:
        array = array.reshape([1] * len(info.shape))
    return numpy_helper.from_array(array, name)
