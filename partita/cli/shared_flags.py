"""The flags that several jobs have. The jobs' functions check their values, as they do a Python caller's."""

import re
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from partita.basics.options.declaration import GROUP_TITLES, Option, declared_options


def flag(parser: Any, usage: str, meaning: str, **more: Any) -> None:
    """Adds a flag. `usage` is `--switch`, `--flag VALUE`, `--flag one|other`, or `--flag VALUE...` if it may repeat."""
    name, _, value = usage.partition(" ")
    kind: dict[str, Any] = {"metavar": value.removesuffix("...")} if value else {"action": "store_true"}
    if value.endswith("..."):
        kind["action"], meaning = "append", f"{meaning} (may be repeated)"
    if "|" in value and value.islower():
        kind["type"] = str.lower
    # argparse formats the help with %.
    parser.add_argument(name, help=meaning.replace("%", "%%"), **kind | more)


def add_declared_flags(parser: ArgumentParser, *declarations: type) -> None:
    """Adds a flag for each option of these TypedDicts, under the heading of its group."""
    options = [option for declaration in declarations for option in declared_options(declaration).values()]
    for group, title in GROUP_TITLES.items():
        section = parser.add_argument_group(title.lower())
        for option in options:
            if option.group == group:
                add_declared_flag(section, option)


def add_declared_flag(parser: Any, option: Option, **more: Any) -> None:
    value = "|".join(option.choices) or option.metavar
    meaning = re.sub(r"`(\w+)`", lambda name: f"--{name[1].replace('_', '-')}", option.help.removesuffix("."))
    if option.default_text:
        meaning += f" (default: {option.default_text})"
    if option.syntax.is_file:
        more["type"] = Path
    if option.type is bool:
        # A switch that isn't given must leave the declared default alone.
        more["default"] = None
    usage = f"{option.flag} {value}{'...' if option.is_repeated else ''}"
    flag(parser, usage, meaning[0].lower() + meaning[1:], **more)


def add_model_flags(parser: ArgumentParser) -> None:
    flag(parser, "model MODEL", "an ONNX file, or to plan only, a JSON graph")
    flag(parser, "--devices FILE", "a YAML or JSON file, or a preset's name", required=True)


def add_bundle_flags(parser: ArgumentParser) -> None:
    flag(parser, "bundle DIR", "the bundle: a folder or a .zip")
    flag(parser, "--custom-ops LIBRARY...", "a shared library of custom operators")
    add_provider_option_flag(parser)
    flag(parser, "--json", "print the result as JSON")


def add_provider_option_flag(parser: ArgumentParser) -> None:
    flag(
        parser, "--provider-option DEVICE.KEY=VALUE...", "an option of a device's provider, even one that names a file"
    )


def add_reference_flags(parser: ArgumentParser) -> None:
    flag(parser, "--model MODEL", "the ONNX model that was partitioned", required=True)
    flag(parser, "--inputs IN.npz", "the inputs (default: generated ones)")


def add_executor_flags(parser: ArgumentParser) -> None:
    flag(parser, "--fuser none|basic|extended|all|default", "the optimization level (default: each device's own)")
    flag(parser, "--executor simple|parallel|profiling|default", "simple runs one piece at a time; profiling traces")
    flag(parser, "--trace TRACE.json", "profile, and write the Chrome trace here (default: partita-trace.json)")
    flag(parser, "--engine local|ray", "run in this process (the default), or on Ray actors")
    flag(parser, "--ray-address ADDRESS", "the Ray cluster (default: start one on loopback)")
