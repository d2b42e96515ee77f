"""The points of a sweep: which fields vary, over which values, and the devices at each point."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, product
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from partita.analysis.sweeps.sweep_options import Axes
from partita.analysis.sweeps.sweep_results import Settings, VariedField
from partita.basics.errors import InputError, did_you_mean, listed, printable, quoted
from partita.devices.cost_tables import CostLayers
from partita.devices.node_prices import link_of
from partita.devices.spec import MAX_INSTANCES, NUMERIC_FIELDS, Device, DeviceList, Link
from partita.modelgraph.input_options import LARGEST_DIMENSION
from partita.runtime.runtime_settings import Runtime

# Each point is a whole planning run, so this bounds the time of one sweep.
MAX_POINTS = 256

Point: TypeAlias = tuple[int | float, ...]
"""One combination of the varied values: a value for each axis."""

_OWNERS: dict[str, type[BaseModel]] = {"": Device, "link": Link, "runtime": Runtime}
_DIMENSION = Annotated[int, Field(ge=0, le=LARGEST_DIMENSION)]


class Axis(VariedField):
    """One varied field or dimension, with its values."""

    device: int | None
    """The position of its device in the list, or None for a dimension."""
    field: str
    """The field's path within the device, such as link.gb_per_s, or the dimension's name."""


@dataclass(frozen=True)
class Grid:
    axes: Sequence[Axis]
    devices: DeviceList
    tables: CostLayers

    def points(self) -> list[Point]:
        """Every point, in the order in which the values were given. The last axis changes fastest."""
        return list(product(*(axis.values for axis in self.axes)))

    def families(self) -> list[list[Point]]:
        """Groups the points that differ only in how much hardware they have, and so share one model.

        Within a family, each point comes after all that are weaker.
        """
        found: dict[Point, list[Point]] = {}
        for point in product(*map(_rising, self.axes)):
            key = tuple(value for axis, value in zip(self.axes, point, strict=True) if not axis.weaker)
            found.setdefault(key, []).append(point)
        return list(found.values())

    def neighbours(self, point: Point) -> Iterator[Point]:
        """The points that are one step back along each axis. `families` lists them all before this point."""
        for position, values in enumerate(map(_rising, self.axes)):
            if step := values.index(point[position]):
                yield (*point[:position], values[step - 1], *point[position + 1 :])

    def is_weaker(self, point: Point, other: Point) -> bool:
        """Whether `point` has less hardware than `other` along some axis, and is no different in any other way."""
        return point != other and all(
            own == theirs or axis.weaker == ("lower" if own < theirs else "higher")
            for axis, own, theirs in zip(self.axes, point, other, strict=True)
        )

    def settings(self, point: Point) -> Settings:
        return {axis.name: value for axis, value in zip(self.axes, point, strict=True)}

    def dims(self, point: Point) -> dict[str, int]:
        return {axis.field: int(value) for axis, value in zip(self.axes, point, strict=True) if axis.device is None}

    def devices_at(self, point: Point) -> DeviceList:
        changes: list[Settings] = [{} for _ in self.devices.devices]
        for axis, value in zip(self.axes, point, strict=True):
            if axis.device is not None:
                changes[axis.device][axis.field] = value
        devices = list(map(self._changed, self.devices.devices, changes))
        if (total := sum(device.count for device in devices)) > MAX_INSTANCES:
            message = f"The sweep reaches {total:,} instances, over the limit of {MAX_INSTANCES:,}. Lower a count."
            raise InputError("too-many-instances", message, "vary")
        try:
            return DeviceList(devices=devices)
        except ValidationError as error:
            raise _bad(f"At {settings_text(self.settings(point))}, {_fault(error)}") from None

    def most_devices(self) -> DeviceList:
        """The devices at the point that has the most hardware."""
        return self.devices_at(tuple(_rising(axis)[-1] for axis in self.axes))

    def _changed(self, device: Device, change: Settings) -> Device:
        def within(owner: str) -> dict[str, Any]:
            return {path.rpartition(".")[2]: value for path, value in change.items() if _owner(path) == owner}

        update, runtime = within(""), within("runtime")
        if link := within("link"):
            known = link_of(device, self.tables)
            if not known and "gb_per_s" not in link:
                name = printable(device.name)
                raise _bad(
                    f"{name} has no link whose latency could vary. Give it one, or vary {name}.link.gb_per_s too."
                )
            update["link"] = Link(**dict(known or ()) | link)
        if "count" in update:
            # No price depends on them, but there must be one for each instance.
            runtime["instance_options"] = list(islice(cycle(device.runtime.instance_options), update["count"]))
        return device.model_copy(update=update | {"runtime": device.runtime.model_copy(update=runtime)})


def grid_of(vary: Axes, devices: DeviceList, tables: CostLayers) -> Grid:
    """Builds the grid, and refuses every fault in `vary` that shows without the model."""
    if not vary:
        raise _bad("A sweep needs something to vary. Write it like npu.count=1,2,4 or dim.batch_size=1,8.")
    # Each of these is a column of every row, even with one value.
    if len(vary) > MAX_POINTS:
        raise _bad(f"A sweep varies at most {MAX_POINTS} fields. Put the fixed ones into the devices file.")
    _check_size(math.prod(map(len, vary.values())))
    grid = Grid([_axis(name, values, devices) for name, values in vary.items()], devices, tables)
    grid.most_devices()
    return grid


def value_text(name: str, value: int | float) -> str:
    """A value as `--vary` takes it, so a size has a unit only where that is exact."""
    if name.endswith("_bytes") and not name.startswith("dim.") and value:
        units = {"TiB": 2**40, "TB": 10**12, "GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10}
        return next((f"{value // each}{unit}" for unit, each in units.items() if not value % each), str(value))
    return str(value).removesuffix(".0")


def settings_text(settings: Settings) -> str:
    return printable(", ".join(f"{name}={value_text(name, value)}" for name, value in settings.items()))


def _check_size(points: int) -> None:
    if points > MAX_POINTS:
        message = f"A sweep has at most {MAX_POINTS} points, and these values make {points:,} or more. Give fewer."
        raise InputError("too-many-points", message, "vary")


def _rising(axis: Axis) -> list[int | float]:
    """The axis's values, from the least hardware to the most."""
    return sorted(axis.values, reverse=axis.weaker == "higher")


def _owner(path: str) -> str:
    return path.rpartition(".")[0]


def _axis(name: str, given: Sequence[int | float | str], devices: DeviceList) -> Axis:
    device, field = _target(name, devices)
    kind: Any = _DIMENSION
    if device is not None:
        declared = _OWNERS[_owner(field)].model_fields[field.rpartition(".")[2]]
        kind = declared.rebuild_annotation()
    adapter = TypeAdapter[int | float](kind, config=ConfigDict(allow_inf_nan=False))
    values: list[int | float] = []
    for value in given:
        try:
            values.append(adapter.validate_python(value))
        except ValidationError as error:
            raise _bad(f"{printable(name)} can't be {quoted(str(value), 40)}: {_fault(error)}") from None
        if values[-1] in values[:-1]:
            raise _bad(f"{printable(name)} has the value {quoted(str(value), 40)} twice. Remove one.")
    weaker = None if device is None else NUMERIC_FIELDS[field]
    return Axis(name=name, values=values, weaker=weaker, device=device, field=field)


def _target(name: str, devices: DeviceList) -> tuple[int | None, str]:
    """The `device` and `field` of an axis. The field is matched from the end, as a device's name may have dots."""
    positions = {device.name: position for position, device in enumerate(devices.devices)}
    for field in NUMERIC_FIELDS:
        if name.endswith(f".{field}") and (owner := name.removesuffix(f".{field}")) in positions:
            return positions[owner], field
    if name.startswith("dim."):
        return None, name.removeprefix("dim.")
    known = [f"{device}.{field}" for device in positions for field in NUMERIC_FIELDS]
    if any(name.startswith(f"{device}.") for device in positions):
        hint = f"The fields that can vary are {', '.join(NUMERIC_FIELDS)}."
    else:
        hint = f"It starts with a device's name ({listed(list(positions))}), or with dim."
    raise _bad(f"{quoted(name)} is not a numeric field of a device.{did_you_mean(name, known)} {hint}")


def _fault(error: ValidationError) -> str:
    message = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{message[:1].lower()}{message[1:]}."


def _bad(message: str) -> InputError:
    return InputError("bad-option", message, "vary")
