"""The child process of `ProviderProcess`: it loads models on a provider, reports on them, and runs them."""

import itertools
import json
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, PartitaError
from partita.runtime.assignments import assignment_of
from partita.runtime.load_reports import DeclinedNode, LoadReport, ProviderInfo
from partita.runtime.provider_options import checked_options, with_trusted
from partita.runtime.providers import find_provider
from partita.runtime.reference import ReferenceModel, SessionError
from partita.runtime.runtime_settings import Runtime, short_name
from partita.runtime.sessions import cause_of, forbid_cpu, open_session, read_data_from

_SESSIONS: dict[int, ReferenceModel] = {}
_NUMBERS = itertools.count()


def main() -> None:
    # A vendor's library prints to standard output, so the replies take a copy of it, and the rest goes to the log.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        try:
            name, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            # A library's own shutdown may hang or crash, and nothing is left to save.
            os._exit(0)
        try:
            reply = _QUESTIONS[name](*arguments)
        except (PartitaError, SessionError) as error:
            reply = error
        pickle.dump(reply, replies)
        replies.flush()


def _info(runtime: Runtime, sample: Path) -> ProviderInfo:
    """The provider's version and options.

    One that can't even load `sample` has bad settings, and must not pass for one that declines every node.
    """
    options, provider = checked_options(runtime), find_provider(runtime.provider)
    if failure := _load(runtime, sample, False).failure:
        message = f"{provider.name} doesn't start: {failure} Check the device's runtime.options."
        raise InputError("missing-provider", message, "devices")
    return ProviderInfo(provider.version + (f" (SDK {provider.sdk})" if provider.sdk else ""), options)


def _load(runtime: Runtime, model: Path, must_take_all: bool) -> LoadReport:
    with tempfile.TemporaryDirectory(dir=model.parent, ignore_cleanup_errors=True) as traces:
        try:
            if runtime.is_cpu:
                open_session(model, runtime)
                return LoadReport()
            assignment = assignment_of(open_session(model, _tracing(runtime, traces)))
            if must_take_all and not assignment.declined:
                open_session(model, runtime, adjust=forbid_cpu)
        except (PartitaError, MemoryError):
            raise
        except Exception as error:
            # Where the file lay is of no use to anyone, and would make the plan's id differ from run to run.
            text = str(error).replace(str(model), "the subgraph").replace(str(model.parent), "")
            return LoadReport(failure=cause_of(RuntimeError(text)))
        reasons = _reasons(Path(traces))
    declined = tuple(DeclinedNode(node.name, node.op, reasons.get(node.name, "")) for node in assignment.declined)
    return LoadReport(declined, took_any=bool(assignment.partitions))


def _tracing(runtime: Runtime, folder: str) -> Runtime:
    """The runtime with the options that make its provider write why it declines nodes. Only QNN has any."""
    if short_name(runtime.provider) != "qnn":
        return runtime
    return with_trusted(runtime, {"enable_framework_op_trace": "1", "framework_op_trace_dir": folder})


def _reasons(folder: Path) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for trace in sorted(folder.glob("*.json")):
        with suppress(ValueError, LookupError, TypeError):
            for node in json.loads(trace.read_bytes())["unsupported_nodes"]:
                reasons[node["node_name"]] = str(node["reason"])
    return reasons


def _open(runtime: Runtime, model: Path | bytes, data_folder: str | None, custom_ops: Sequence[str]) -> int:
    """Keeps a session of the model, and returns its number."""
    number = next(_NUMBERS)
    adjust = partial(read_data_from, data_folder) if data_folder else None
    _SESSIONS[number] = ReferenceModel(partial(open_session, model, runtime, custom_ops, adjust))
    return number


def _run(number: int, feed: dict[str, Any]) -> dict[str, Any]:
    return _SESSIONS[number].run(feed)


def _close(number: int) -> None:
    del _SESSIONS[number]


_QUESTIONS: dict[str, Callable[..., object]] = {
    "info": _info,
    "load": _load,
    "open": _open,
    "run": _run,
    "close": _close,
}
