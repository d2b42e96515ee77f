"""The options that shape planning. A bundle stores them, so that its plan can be explained and planned again."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Generic, NamedTuple, Never, TypedDict

from partita.basics.options.declaration import Option, Unparsed
from partita.basics.options.syntax import Entries, File
from partita.basics.text_files import FILE_NAME, decode
from partita.planning.objective import ObjectiveName

MAX_EFFORT = 1000.0


class Pin(NamedTuple):
    pattern: str
    """A node's name, an operator, or a glob over names."""
    device: str
    """The name of a device, or of one of its instances."""

    def __str__(self) -> str:
        return f"{self.pattern}={self.device}"


class StatePair(NamedTuple):
    """An input that lasts from one call to the next, and the output that renews it. An option's may hold a *."""

    output: str | None
    """None for an input that is given when a sequence starts, and stays."""
    input: str

    def __str__(self) -> str:
        return self.input if self.output is None else f"{self.output}={self.input}"


AUTO_STATE = StatePair(None, "auto")
"""Stands for all the pairs that have the usual names."""


class _Pins(Entries):
    """A list, since one pattern may have several pins, which must then all hold."""

    advice = " The pattern may also be a node or an operator, and the device an instance: conv_0=npu:1, Softmax=cpu."

    def collect(self, entries: list[tuple[str, Any]], option: Option) -> list[Pin]:
        return [Pin(*entry) for entry in entries]

    def entries(self, value: list[Pin]) -> Iterable[tuple[str, Any]]:
        return value


class _StatePairs(Entries):
    """An entry is an output with its input, or an input with None."""

    advice = " Other forms are h_out=h_in, an input alone, and auto."

    def split(self, text: str) -> tuple[str, str | None]:
        return super().split(text) if "=" in text else (text.strip(), None)

    def parse_value(self, name: str, given: Any, option: Option) -> str | None:
        paired = name if given is None else super().parse_value(name, given, option)
        if not paired or not name.count("*") == paired.count("*") <= 1:
            raise ValueError(given)
        return None if given is None else paired

    def collect(self, entries: list[tuple[str, Any]], option: Option) -> list[StatePair]:
        def alone(name: str) -> StatePair:
            return AUTO_STATE if name.lower() == AUTO_STATE.input else StatePair(None, name)

        return [alone(name) if paired is None else StatePair(name, paired) for name, paired in entries]

    def entries(self, value: list[StatePair]) -> Iterable[tuple[str, Any]]:
        return [(name, None) if output is None else (output, name) for output, name in value]

    def text(self, name: str, value: str | None) -> str:
        return name if value is None else super().text(name, value)


class _PlugInOptions(Entries):
    """Only the plug-in knows whether it wants `1.50` as a number or as text, so a value keeps its spelling."""

    noun = "plug-in option"

    def split(self, text: str) -> tuple[str, str]:
        name, value = text.split("=", 1)
        return name.strip(), value.strip()

    def parse_value(self, name: str, given: Any, option: Option) -> Any:
        if isinstance(given, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(given)
                if not isinstance(value, str) and json.dumps(value) == given:
                    return value
        return given

    def collect(self, entries: list[tuple[str, Any]], option: Option) -> dict[str, Any]:
        return dict(entries)


class _FallbackRules(File):
    max_bytes = 2**24

    def is_content(self, given: object) -> bool:
        # Unlike Path.is_file, isfile takes text that is too long to be a file's name.
        return isinstance(given, str) and not (FILE_NAME.fullmatch(given) or os.path.isfile(given))  # noqa: PTH113

    def parse_content(self, content: Any, option: Option) -> str:
        # Imported here, so that `--help` doesn't load the planning graph.
        from partita.planning.inputs.fallback_rules import plain_rules

        if not isinstance(content, str | bytes):
            raise ValueError("should be the rules as text.")
        return plain_rules(decode(content, option.name) if isinstance(content, bytes) else content)

    def content_schema(self) -> dict[str, Any]:
        return {"type": "string"}


class PlanKeywords(TypedDict, Generic[Unparsed], total=False):
    objective: Annotated[
        ObjectiveName,
        Option(
            "",
            "What to make small: the time of one request, or the time between results in a stream.",
            default="latency",
            example="throughput",
        ),
    ]
    effort: Annotated[
        float,
        Option(
            "X",
            "Multiplies the work that a search may do.",
            default=1.0,
            example="4",
            bounds={"gt": 0, "le": MAX_EFFORT},
        ),
    ]
    deadline_s: Annotated[
        float | None,
        Option(
            "S",
            "Stops a search after this many seconds. The result then depends on the machine.",
            example="30",
            label="Deadline",
            bounds={"gt": 0},
        ),
    ]
    pin: Annotated[
        list[Pin] | Unparsed,
        Option(
            "PATTERN=DEVICE",
            "Puts a node, an operator or a glob of node names on a device.",
            example="/encoder/*=cpu",
            label="Pins",
            syntax=_Pins(),
        ),
    ]
    partition_config: Annotated[
        str | Unparsed,
        Option(
            "FILE",
            "Rules in Paddle Lite's format, one a line, that force nodes to the fallback.",
            default="",
            example="Conv:x:y",
            syntax=_FallbackRules(),
        ),
    ]
    min_subgraph_size: Annotated[
        int,
        Option(
            "N",
            "The fewest nodes in an accelerator's subgraph, for devices that set none themselves.",
            default=1,
            example="3",
            label="Smallest subgraph",
            bounds={"ge": 1},
        ),
    ]
    state: Annotated[
        list[StatePair] | Unparsed,
        Option(
            "OUTPUT=INPUT",
            "Keeps this output on its device as that input of the next call. An input alone stays as it is, "
            "and auto finds the pairs by their names.",
            example="present.*=past_key_values.*",
            group="sizes",
            syntax=_StatePairs(),
        ),
    ]
    partitioner_option: Annotated[
        dict[str, Any] | Unparsed,
        Option(
            "NAME=VALUE",
            "Sets one of a plug-in's own options.",
            example="steps=4",
            label="Plug-in options",
            syntax=_PlugInOptions(),
        ),
    ]
    rewrite: Annotated[
        bool,
        Option("", "Replaces operators that a device lacks with ones that it has, where that helps.", default=False),
    ]
    approximate: Annotated[bool, Option("", "Lets `rewrite` use approximations too.", default=False)]


class PlanOptions(PlanKeywords[Never]):
    """The parsed values of these options, and the strategy, which Python's functions take as an argument of its own."""

    partitioner: Annotated[
        str,
        Option(
            "NAME",
            "The strategy: greedy-first-support, branch-parallel, cost-based, or a plug-in's name.",
            default="greedy-first-support",
            example="cost-based",
            label="Strategy",
        ),
    ]
