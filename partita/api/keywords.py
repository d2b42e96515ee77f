"""Turns a function's keywords into parsed options, and into a request. This is the only door that reads paths."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from partita.analysis.gates.gate_options import GateKeywords
from partita.api.argument_types import AnyDevices, AnyForm, AnyModel
from partita.api.arguments import as_json_value, as_list, as_path, model_file
from partita.api.options import Options, RequestKeywords
from partita.api.request import PartitionRequest
from partita.basics.options.declaration import Option, declared_options
from partita.basics.options.parsing import parse_options
from partita.basics.options.syntax import File
from partita.devices.devices_file import devices_from, load_devices
from partita.partitioners.registry import strategy_of
from partita.planning.contract import ModelPartitioner
from partita.runtime.provider_options import ProviderOption, TrustedOptions

AnyPartitioner: TypeAlias = str | ModelPartitioner | type[ModelPartitioner]
_Options = TypeVar("_Options", bound=Mapping[str, Any])


class PlanningKeywords(RequestKeywords[AnyForm], total=False):
    """The keywords of a function that plans. No request can hold `provider_option`, so it isn't a declared option."""

    provider_option: ProviderOption


class PartitionKeywords(PlanningKeywords, GateKeywords[AnyForm]):
    """The keywords of a function that plans, and checks gates."""


def parse_keywords(declaration: type[_Options], keywords: Mapping[str, Any], what: str = "The options") -> _Options:
    """Like `parse_options`, but it also takes paths, and Python's and NumPy's own containers and numbers."""
    options = declared_options(declaration)
    given = {name: _as_request_value(value, options[name]) for name, value in keywords.items() if name in options}
    return parse_options(declaration, given, what)


@contextmanager
def request_of(
    model: AnyModel, devices: AnyDevices, keywords: Mapping[str, Any], partitioner: AnyPartitioner | None = None
) -> Iterator[PartitionRequest]:
    """The request that a function's arguments make. A model in memory has a temporary file for as long as the block."""
    own = None if isinstance(partitioner, str | None) else strategy_of(partitioner)
    if partitioner is not None:
        keywords = {**keywords, "partitioner": own.kind.name if own else partitioner}
    options = parse_keywords(Options, keywords)
    if isinstance(devices, str | os.PathLike):
        listed = load_devices(os.fspath(devices))
    else:
        listed = devices_from(as_json_value(devices, "devices"))
    names = {name for device in listed.devices for name in (device.name, *device.instance_names)}
    given = TrustedOptions.parse(keywords.get("provider_option"), names)
    with model_file(model) as path:
        yield PartitionRequest(path, listed, options, trusted=True, own_strategy=own, provider_options=given)


def _as_request_value(given: Any, option: Option) -> Any:
    if not isinstance(option.syntax, File):
        if isinstance(given, Mapping):
            # JSON refuses NumPy's numbers as keys, and variants are often named by their sizes.
            given = {name if isinstance(name, str) else str(name): value for name, value in given.items()}
        return as_json_value(given, option.name) if option.is_repeated else given
    contents = []
    for each in as_list(given) if option.is_repeated else [given]:
        if option.syntax.is_content(each):
            contents.append(each)
        else:
            contents += option.syntax.load(as_path(each, option.name), option)
    return contents if option.is_repeated else contents[0]
