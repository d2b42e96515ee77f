"""The options as Python's keywords, and the request that they make."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from partita.api.argument_types import AnyDevices, AnyModel, AnyPath, AnyTable
from partita.api.arguments import as_json, as_list, as_table, model_file
from partita.api.options import Options
from partita.api.request import PartitionRequest
from partita.basics.text_files import FILE_NAME, decode, read_bytes
from partita.basics.validation import validated
from partita.devices.cost_tables import CostLayers
from partita.devices.devices_file import devices_from, load_devices
from partita.partitioners.registry import strategy_of
from partita.planning.contract import ModelPartitioner
from partita.planning.objective import ObjectiveName
from partita.runtime.provider_options import ProviderOption, TrustedOptions

AnyPartitioner: TypeAlias = str | ModelPartitioner | type[ModelPartitioner]
_Settings: TypeAlias = Mapping[str, Any] | Sequence[str]
"""A dict, or NAME=VALUE texts as on the command line."""
_MOST_CONFIG_BYTES = 2**24


class InputKeywords(TypedDict, total=False):
    shape: _Settings
    dim: _Settings
    assume: _Settings
    up_to: _Settings
    value: _Settings
    tensor_type: _Settings


class PlanningKeywords(InputKeywords, total=False):
    variant: _Settings
    partitioner_option: _Settings
    objective: ObjectiveName
    effort: float
    deadline_s: float | None
    rewrite: bool
    approximate: bool
    pin: _Settings
    state: _Settings
    partition_config: AnyPath
    min_subgraph_size: int
    costs: AnyTable | Sequence[AnyTable]
    preferred_costs: AnyTable | None
    fallback_costs: AnyTable | None
    provider_option: ProviderOption


@contextmanager
def request_of(
    model: AnyModel, devices: AnyDevices, keywords: Mapping[str, Any], partitioner: AnyPartitioner | None = None
) -> Iterator[PartitionRequest]:
    values = {name: _option(name, value) for name, value in keywords.items() if name in Options.model_fields}
    own = None if isinstance(partitioner, str | None) else strategy_of(partitioner)
    if partitioner is not None:
        values["partitioner"] = own.kind.name if own else partitioner
    options = validated(Options, values, None, "The options")
    if isinstance(devices, str | os.PathLike):
        listed = load_devices(os.fspath(devices))
    else:
        listed = devices_from(json.loads(as_json(devices, "devices")))
    first, last = (
        as_table(keywords[name], name) if name in keywords else None for name in ("preferred_costs", "fallback_costs")
    )
    costs = CostLayers(first, tuple(as_table(table, "costs") for table in as_list(keywords.get("costs", []))), last)
    names = {name for device in listed.devices for name in (device.name, *device.instance_names)}
    given = TrustedOptions.parse(keywords.get("provider_option"), names)
    with model_file(model) as path:
        yield PartitionRequest(path, listed, options, costs, trusted=True, own_strategy=own, provider_options=given)


def _option(name: str, value: Any) -> Any:
    """As a flag or a form would give it, so that one request has one id."""
    if name == "partition_config" and isinstance(value, str | os.PathLike):
        is_file = not isinstance(value, str) or FILE_NAME.fullmatch(value) or os.path.isfile(value)  # noqa: PTH113
        return decode(read_bytes(Path(value), name, _MOST_CONFIG_BYTES), name) if is_file else value
    if not isinstance(Options.model_fields[name].default, list):
        return value
    if isinstance(value, Mapping) and name == "variant":
        return [
            f"{key}:{','.join(_option('dim', dims)) if isinstance(dims, Mapping) else dims}"
            for key, dims in value.items()
        ]
    if isinstance(value, Mapping):
        return [f"{key}={_written(name, item)}" for key, item in value.items()]
    return as_list(value)


def _written(name: str, value: Any) -> str:
    if isinstance(value, str) and name != "value":
        return value
    # The last = ends the name.
    text = as_json(value, name).replace("=", "\\u003d")
    return text.strip("[]").replace(", ", "x") if name == "shape" else text
