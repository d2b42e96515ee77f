"""Finds the module that the build compiled from `loop.py` (see hatch_build.py), or else runs that file as Python."""

import hashlib
import logging
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from partita.partitioners.search.annealer.loop import MarkovChain

_SOURCE = Path(__file__).with_name("loop.py")
_FAILURE = Path(__file__).with_name("_built") / "failure.txt"


@cache
def markov_chain_class() -> type["MarkovChain"]:
    """The compiled class if there is one of this very source. Else the Python class, after one warning."""
    name = f"loop_{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]}"
    try:
        module = import_module(f"{__package__}._built.{name}")
    except ImportError as error:
        logging.getLogger("partita").warning(
            "warning: cost-based will find the same plan, but up to 100 times more slowly. Its search runs as Python, "
            "because %s Install Partita again to compile it.",
            _reason(error),
        )
        module = import_module(f"{__package__}.loop")
    found: type[MarkovChain] = module.MarkovChain
    return found


def _reason(error: ImportError) -> str:
    if _FAILURE.exists():
        return _FAILURE.read_text(encoding="utf-8")
    if isinstance(error, ModuleNotFoundError):
        return "loop.py has changed since the install, or the install didn't build it."
    return f"its module didn't load ({error})."
