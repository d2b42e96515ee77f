"""The options that set gates: conditions on a plan that fail a build."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Never, Optional, TypedDict

from partita.basics.options.declaration import Option, Syntax, Unparsed
from partita.basics.options.syntax import File

if TYPE_CHECKING:
    from partita.planning.plan import Plan


class _Share(Syntax):
    """A fraction, which may be written as a percentage."""

    def parse(self, given: Any, option: Option) -> Any:
        if isinstance(given, str) and given.rstrip().endswith("%"):
            with suppress(ValueError):
                return float(given.rstrip()[:-1]) / 100
        return given


class _StoredPlan(File):
    """Its methods import what they need, so that `--help` doesn't load pydantic."""

    def is_content(self, given: object) -> bool:
        from partita.planning.plan import Plan

        return isinstance(given, Plan)

    def load(self, path: Path, option: Option) -> list[Any]:
        from partita.bundles.bundle import read_plan

        return [read_plan(path, option.name)]

    def parse_content(self, content: Any, option: Option) -> "Plan":
        from partita.bundles.plan_file import parse_plan
        from partita.planning.plan import Plan

        if isinstance(content, Plan):
            return content
        return parse_plan(content if isinstance(content, bytes) else json.dumps(content).encode(), option.name)

    def content_json(self, value: "Plan") -> Any:
        return value.model_dump(mode="json")

    def content_schema(self) -> dict[str, Any]:
        return {"$ref": "#/components/schemas/Plan"}


class GateKeywords(TypedDict, Generic[Unparsed], total=False):
    require_device: Annotated[
        list[str] | Unparsed,
        Option(
            "NAME",
            "Fails if a node is on none of these devices or instances.",
            example="npu",
            label="Required devices",
            group="gates",
        ),
    ]
    allow_fallback: Annotated[
        list[str] | Unparsed,
        Option(
            "OP|GLOB",
            "An operator, a node's name or a glob over either, that `require_device` lets fall back.",
            example="NonMaxSuppression",
            label="Allowed on the fallback",
            group="gates",
        ),
    ]
    max_subgraphs: Annotated[
        int | None,
        Option(
            "N",
            "Fails if the accelerators have more subgraphs than this, in all.",
            example="2",
            label="Most subgraphs",
            group="gates",
            bounds={"ge": 0},
        ),
    ]
    max_latency_ms: Annotated[
        float | None,
        Option(
            "MS",
            "Fails if the predicted latency is above this.",
            example="20",
            label="Longest latency",
            group="gates",
            bounds={"ge": 0},
        ),
    ]
    max_period_ms: Annotated[
        float | None,
        Option(
            "MS",
            "Fails if the predicted period, the time between results in a stream, is above this.",
            example="3.5",
            label="Longest period",
            group="gates",
            bounds={"ge": 0},
        ),
    ]
    baseline: Annotated[
        Optional["Plan"] | Unparsed,
        Option(
            "PLAN",
            "Fails if the plan is worse than this earlier plan.json.",
            label="Baseline plan",
            group="gates",
            syntax=_StoredPlan(),
        ),
    ]
    baseline_tolerance: Annotated[
        float | Unparsed,
        Option(
            "SHARE",
            "By how much a figure may exceed the baseline's: 0.05 or 5%.",
            default=0.0,
            example="5%",
            group="gates",
            bounds={"ge": 0},
            syntax=_Share(),
        ),
    ]


class Gates(GateKeywords[Never]):
    """The parsed values of the options that set gates."""
