"""Hands a named tuple of arrays to a kernel as one pointer.

numba passes each array as seven words or more, and checks each index for a minus sign. With forty arrays, that is
most of what it compiles. Here a tuple is a table of (address, length, columns), and a kernel may only index its
arrays, from 0 up, and take their `len`.
"""

import operator
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global, signature
from numba.extending import NativeValue, lower_builtin, lower_getattr_generic, models, register_model, unbox

_WORD = cgutils.intp_t
_ADDRESS, _LENGTH, _COLUMNS = range(3)


class ArrayTable:
    def __init__(self, arrays: Any) -> None:
        if not all(array.flags.c_contiguous for array in arrays):
            raise ValueError("A kernel's arrays must be contiguous.")
        self._rows = np.array([(array.ctypes.data, len(array), array.shape[-1]) for array in arrays], np.uint64)
        self.address = self._rows.ctypes.data
        self._numba_type_ = _TableType({name: from_dtype(array.dtype) for name, array in arrays._asdict().items()})


class _TableType(types.Type):  # type: ignore[misc]
    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(f"Table({','.join(f'{name}:{dtype}' for name, dtype in fields.items())})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"Table_{next(iter(self.fields))}_{len(self.fields)}", ()


class _RowType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Row({element})")


@register_model(_TableType)
@register_model(_RowType)
class _Pointer(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _TableType

    def generic_resolve(self, table: _TableType, name: str) -> _RowType | None:
        return _RowType(table.fields[name]) if name in table.fields else None


@infer_global(len)
@infer_global(operator.getitem)
@infer_global(operator.setitem)
class _Access(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: Any, _: Any) -> Any:
        row = arguments[0]
        if not isinstance(row, _RowType):
            return None
        if len(arguments) == 1:
            return signature(types.int64, row)
        index = types.UniTuple(types.int64, 2) if isinstance(arguments[1], types.BaseTuple) else types.int64
        return (
            signature(row.element, row, index)
            if len(arguments) == 2
            else signature(types.none, row, index, row.element)
        )


def _word(builder: Any, row: Any, column: int) -> Any:
    word = builder.load(builder.gep(row, [_WORD(column)]))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


def _element(context: Any, builder: Any, kind: _RowType, row: Any, index: Any) -> Any:
    if index.type != _WORD:
        first = builder.mul(builder.extract_value(index, 0), _word(builder, row, _COLUMNS))
        index = builder.add(first, builder.extract_value(index, 1))
    start = builder.inttoptr(_word(builder, row, _ADDRESS), context.get_data_type(kind.element).as_pointer())
    return builder.gep(start, [index])


def _unbox(kind: _TableType, table: Any, boxing: Any) -> Any:
    address = boxing.pyapi.object_getattr_string(table, "address")
    pointer = boxing.builder.bitcast(boxing.pyapi.long_as_voidptr(address), _WORD.as_pointer())
    boxing.pyapi.decref(address)
    return NativeValue(pointer)


def _field(context: Any, builder: Any, kind: _TableType, table: Any, name: str) -> Any:
    return builder.gep(table, [_WORD(3 * list(kind.fields).index(name))])


def _length(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
    return _word(builder, arguments[0], _LENGTH)


def _get(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
    return context.unpack_value(builder, call.return_type, _element(context, builder, call.args[0], *arguments))


def _set(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
    context.pack_value(builder, call.args[2], arguments[2], _element(context, builder, call.args[0], *arguments[:2]))
    return context.get_dummy_value()


unbox(_TableType)(_unbox)
lower_getattr_generic(_TableType)(_field)
lower_builtin(len, _RowType)(_length)
lower_builtin(operator.getitem, _RowType, types.Any)(_get)
lower_builtin(operator.setitem, _RowType, types.Any, types.Any)(_set)
