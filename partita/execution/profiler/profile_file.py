"""Reads a profile, whichever tool wrote it."""

import json

from partita.basics.errors import InputError
from partita.basics.text_files import decode
from partita.execution.profiler.kernels import Run
from partita.execution.profiler.onnxruntime_events import runs_of
from partita.execution.profiler.trtexec_layers import is_layer_profile, layers_of

MAX_PROFILE_BYTES = 2**30


def read_runs(data: bytes) -> list[Run]:
    """The kernels of the main graph in each run, in running order."""
    try:
        parsed = json.loads(decode(data, "profile"))
        entries = parsed["traceEvents"] if isinstance(parsed, dict) else parsed
        runs = [layers_of(entries)] if is_layer_profile(entries) else runs_of(entries)
    except json.JSONDecodeError as error:
        raise _bad(f"is malformed or cut short at line {error.lineno}. Did the program end profiling?") from None
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        raise _bad(
            "is not one that onnxruntime wrote with enable_profiling, nor one that trtexec wrote with --exportProfile."
        ) from None
    if not any(runs):
        raise _bad("holds no node times. Run the model a few times before profiling ends.")
    return runs


def _bad(problem: str) -> InputError:
    return InputError("bad-profile", f"The profile {problem}", "profile")
