"""All the options of a partition request: reading, planning, accuracy, pricing and the variants."""

import re
from typing import Annotated, Any, Never, TypedDict

from partita.api.accuracy_options import AccuracyKeywords, AccuracyOptions
from partita.api.cost_options import CostKeywords, CostOptions
from partita.basics.errors import InputError, listed, quoted
from partita.basics.options.declaration import Option, Unparsed
from partita.basics.options.syntax import Entries
from partita.modelgraph.input_options import InputKeywords, InputOptions, Sizes
from partita.planning.inputs.plan_options import PlanKeywords, PlanOptions

MAX_VARIANTS = 64
MAX_CACHE = 2**20
PROMPT_CHUNK = 32
_VARIANT_NAME = re.compile(r"[\w.-]{1,64}")


class _Variants(Entries):
    separator = ":"
    advice = " Its name may have up to 64 letters, digits, dots, dashes and underscores."

    def split(self, text: str) -> tuple[str, str]:
        name, sizes = text.split(":", 1)
        return name.strip(), sizes.strip()

    def parse_value(self, name: str, given: Any, option: Option) -> dict[str, int]:
        if not (_VARIANT_NAME.fullmatch(name) and given):
            raise ValueError(given)
        dims: dict[str, int] = Sizes().parse(given.split(",") if isinstance(given, str) else [given], option)
        return dims

    def collect(self, entries: list[tuple[str, Any]], option: Option) -> dict[str, Any]:
        if len(entries) > MAX_VARIANTS:
            raise InputError("bad-option", f"A bundle has at most {MAX_VARIANTS} variants. Give fewer.", option.name)
        variants: dict[str, Any] = {}
        for name, dims in entries:
            if variants.setdefault(name, dims) != dims:
                raise InputError("bad-option", f"Two variants are named {quoted(name)}. Rename one.", option.name)
        return variants

    def text(self, name: str, value: dict[str, int]) -> str:
        return f"{name}:{','.join(f'{dim}={size}' for dim, size in value.items())}"


class CacheKeywords(TypedDict, total=False):
    """The options of a fixed cache, which `profile` takes too."""

    cache: Annotated[
        int | None,
        Option(
            "N",
            "Gives a decoder a fixed cache of this many tokens, with the variants prompt and token.",
            example="1024",
            label="Fixed cache",
            group="sizes",
            bounds={"ge": 1, "le": MAX_CACHE},
        ),
    ]
    prompt_chunk: Annotated[
        int,
        Option(
            "N",
            "With `cache`, how many tokens the variant prompt takes at once.",
            default=PROMPT_CHUNK,
            example="64",
            group="sizes",
            bounds={"ge": 1, "le": MAX_CACHE},
        ),
    ]


class RequestKeywords(
    InputKeywords[Unparsed],
    PlanKeywords[Unparsed],
    AccuracyKeywords[Unparsed],
    CostKeywords[Unparsed],
    CacheKeywords,
    total=False,
):
    """An option that is declared here is not stored in the bundle. That suits one whose effect is in the graph."""

    variant: Annotated[
        dict[str, dict[str, int]] | Unparsed,
        Option(
            "NAME:DIM=N,DIM=N",
            "Adds fixed pieces for these sizes. All variants share one copy of the weights.",
            example="prompt:length=64,batch=1",
            label="Variants",
            group="sizes",
            syntax=_Variants(),
        ),
    ]


class Options(RequestKeywords[Never], InputOptions, PlanOptions, AccuracyOptions, CostOptions):
    """The parsed values of every option of a partition request."""


def check_variants_fit_dims(options: Options) -> None:
    """Refuses a variant that gives another size to a dimension that `dim` fixes for all."""
    for name, dims in options["variant"].items():
        if both := [dim for dim, size in dims.items() if options["dim"].get(dim, size) != size]:
            message = f"--dim fixes {listed(both)} for all variants, and {quoted(name)} has another size. Remove one."
            raise InputError("bad-option", message, "variant")


def check_cache_options(options: Options) -> None:
    if options["cache"] and options["variant"]:
        message = "--cache makes its own variants, prompt and token. Remove --variant, and set --prompt-chunk."
        raise InputError("bad-option", message, "variant")
    if options["cache"] and (options["start"] or options["end"]):
        message = (
            "--cache needs the whole decoder, since it checks a step from the tokens to the new cache. "
            "Remove --start and --end, and keep what they cut off on the fallback device with --pin."
        )
        raise InputError("bad-option", message, "cache")
    if options["prompt_chunk"] != PROMPT_CHUNK and not options["cache"]:
        raise InputError("bad-option", "--prompt-chunk needs --cache. Add that, or remove it.", "prompt_chunk")
