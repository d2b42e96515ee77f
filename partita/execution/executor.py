"""`Executor`: runs a bundle."""

import gc
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from threading import Event
from typing import Any, Self
from warnings import warn

from partita.basics.errors import InputError, RunError, check_choice
from partita.basics.output_files import check_out
from partita.bundles.bundle import Bundle, bundle_paths, open_bundle
from partita.execution import run_settings
from partita.execution.cache_engine import CacheEngine
from partita.execution.declined_nodes import Declined, check_strict, fallback_messages
from partita.execution.engine import Engine, EngineOptions, PendingRequest
from partita.execution.held_state import HeldState
from partita.execution.loaded_piece import check_runnable, check_unchanged
from partita.execution.local_engine import local_engine
from partita.execution.sequence import StateSequence
from partita.execution.trace import Trace
from partita.feeds.original_form import original_form
from partita.feeds.variant_picker import VariantPicker
from partita.runtime.provider_options import ProviderOption
from partita.runtime.runtime_settings import Fuser

_EngineStarter = Callable[[Bundle, EngineOptions], Engine]
DEFAULT_TRACE = "partita-trace.json"
# Each request checks the process id, and a system call would show in a small model's latency.
_process_id = cache(os.getpid)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process_id.cache_clear)


class Executor:
    """Runs a bundle's pieces and gives the whole model's outputs. Several threads may call one executor.

    A tensor is a NumPy array, a sequence a list, and an empty optional None. Faults raise `PartitaError`.
    A bundle that was partitioned with `cache` takes and gives what the original model does.
    """

    _hides_cache = True

    def __init__(
        self,
        bundle: Bundle,
        options: EngineOptions,
        start_engine: _EngineStarter = local_engine,
        resources: ExitStack | None = None,
    ) -> None:
        """Use `Executor.open`, which also refuses altered files, a strict device's declined nodes and oversized feeds.

        `verify` and `profile` start here, since they report the first two and need any size.
        The executor closes `resources` when it closes.
        """
        fixed = bundle.plan.cache if self._hides_cache else None
        self._plan = original_form(bundle.plan) if fixed else bundle.plan
        self._in_flight, self._steps_in_flight = options.in_flight, options.steps_in_flight
        self._process = _process_id()
        with resources or ExitStack() as stack:
            self._engine = start_engine(bundle, options)
            stack.callback(self._engine.close)
            self._held: HeldState | None = None
            if options.keeps_limits:
                # A bundle without a limit opens without the planner's modules.
                from partita.execution.limits.limited_engine import LimitedEngine

                self._engine = LimitedEngine(self._engine, bundle)
                self._held = HeldState(self._engine.check_room)
            if fixed:
                self._engine = CacheEngine(self._engine, bundle.plan, fixed)
            self._feeds = VariantPicker(self._plan)
            # Also runs at exit: a worker still inside onnxruntime would abort the interpreter.
            self._close = weakref.finalize(self, _release, stack.pop_all(), self._process)

    @classmethod
    def open(
        cls,
        bundle: str | os.PathLike[str],
        *,
        fuser: Fuser | None = None,
        executor: run_settings.ExecutorKind = "default",
        in_flight: int | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        trace: str | os.PathLike[str] | None = None,
        engine: run_settings.EngineKind = "local",
        ray_address: str | None = None,
        on_trace: Callable[[str], object] | None = None,
        provider_option: ProviderOption = (),
        on_warning: Callable[[str], object] | None = None,
    ) -> Self:
        """Loads a bundle: a folder or a zip. A piece or data file that was altered since it was written is refused.

        fuser: onnxruntime's optimization level, in place of each device's `runtime.fuser`.
        executor: `simple` runs one piece at a time. `profiling` is `parallel`, and on closing it writes
            a Chrome trace to `trace` and prints predicted against measured times to standard error.
        in_flight: how many requests run at once, in place of the plan's number. Others wait their turn,
            and so do those for which a device's `max_memory_bytes` leaves no room.
        custom_ops: shared libraries of custom operators.
        engine: `ray` gives each device instance an actor, on the cluster at `ray_address` or on a local one.
        on_trace: takes the profiling executor's table of times, in place of standard error.
        provider_option: `DEVICE.KEY=VALUE` texts, or a dict, for the options that a bundle is not trusted with.
        on_warning: takes each of `warnings`, in place of a `RuntimeWarning`.
        """
        _check_options(fuser, executor, engine, trace, ray_address)
        with ExitStack() as stack:
            opened = stack.enter_context(open_bundle(bundle))
            plan = opened.plan
            check_runnable(plan)
            is_traced = executor == "profiling" or trace is not None
            options = run_settings.engine_options(
                plan,
                fuser=fuser,
                executor="profiling" if is_traced else executor,
                in_flight=in_flight,
                custom_ops=custom_ops,
                provider_option=provider_option,
            )
            if is_traced:
                recording, target = Trace(plan), Path(trace or DEFAULT_TRACE).absolute()
                check_out(target, bundle_paths(Path(bundle), plan), "trace")
                stack.callback(_report, recording, target, on_trace or partial(print, file=sys.stderr))
                options = replace(options, record=recording.record)
            check_unchanged(opened)
            start_engine: _EngineStarter = (
                partial(_ray_engine, address=ray_address) if engine == "ray" else local_engine
            )
            if any(each.max_memory_bytes is not None for each in plan.instances):
                options = replace(options, keeps_limits=True)
            loaded = cls(opened, options, start_engine, stack.pop_all())
            stack.callback(loaded.close)
            check_strict(loaded.declined)
            for message in loaded.warnings:
                (on_warning or partial(warn, category=RuntimeWarning, stacklevel=2))(message)
            stack.pop_all()
            return loaded

    @property
    def inputs(self) -> list[str]:
        """The model's input names, in declared order."""
        return list(self._plan.inputs)

    @property
    def outputs(self) -> list[str]:
        """The model's output names, in declared order."""
        return list(self._plan.outputs)

    @property
    def in_flight(self) -> int:
        """How many calls of `run` it serves at once. The others wait their turn."""
        return self._in_flight

    @property
    def has_state(self) -> bool:
        """Whether it was partitioned with `state` or `cache`, so that `sequence` can be used."""
        return bool(self._plan.state)

    @property
    def declined(self) -> list[Declined]:
        """The nodes that run on the CPU because their device's provider declined them."""
        return list(self._engine.declined)

    @property
    def warnings(self) -> list[str]:
        """A message for each device that has `declined` nodes."""
        return fallback_messages(self._engine.declined)

    def run(self, feed: Mapping[str, Any], *, cancel: Event | None = None) -> dict[str, Any]:
        """The outputs by name. Subgraphs that don't depend on each other overlap, and so do several threads' calls.

        cancel: once another thread sets it, the request leaves the queue or stops at its next node, and raises.
        """
        return self._named(self._engine.run(*self._checked(feed), self._in_flight, cancel))

    def stream(
        self, feeds: Iterable[Mapping[str, Any]], *, in_flight: int | None = None
    ) -> Generator[dict[str, Any], None, None]:
        """Each feed's outputs, in order, with up to `in_flight` feeds under way.

        A feed is copied as it is taken, so its arrays may be reused. An error comes after the outputs of all
        earlier feeds. Closing or dropping the generator cancels the rest.
        """
        if isinstance(feeds, Mapping):
            raise InputError("bad-input", "stream takes a list or iterator of feeds. For one, call run.", "inputs")
        return self._stream(iter(feeds), run_settings.checked_in_flight(in_flight, self._in_flight))

    def sequence(self, state: Mapping[str, Any] | None = None) -> StateSequence:
        """Steps that keep the plan's state between them. It starts as `state`, by input name, and else as zeros."""
        if not self._plan.state:
            raise InputError("no-state", "The bundle has no state to keep. Partition the model with --state.", "state")
        given = {} if state is None else state
        return StateSequence(self._plan, self._engine, self._steps_in_flight, self._check_process, given, self._held)

    def close(self) -> None:
        """Stops running requests, which raise, and frees the pieces."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stream(self, feeds: Iterator[Mapping[str, Any]], in_flight: int) -> Generator[dict[str, Any], None, None]:
        window: deque[PendingRequest] = deque()
        fault: Exception | None = None
        try:
            while True:
                try:
                    window.append(self._engine.submit(*self._checked(next(feeds), copy=True), in_flight))
                except StopIteration:
                    break
                except Exception as error:
                    fault = error
                    break
                while window and (len(window) >= in_flight or window[0].done()):
                    yield self._oldest(window)
            while window:
                yield self._oldest(window)
            if fault:
                raise fault
        finally:
            # Newest first, or each cancellation would let the next request start.
            for request in reversed(window):
                request.cancel()

    def _check_process(self) -> None:
        # A fork copies none of the threads, so the request would wait for ever.
        if _process_id() != self._process:
            raise RunError("executor-forked", "This executor was opened before a fork. Open one in each process.")

    def _checked(self, feed: Mapping[str, Any], copy: bool = False) -> tuple[list[Any], int]:
        self._check_process()
        return self._feeds.checked(feed, copy)

    def _oldest(self, window: deque[PendingRequest]) -> dict[str, Any]:
        outputs = self._named(window[0].result())
        window.popleft()
        return outputs

    def _named(self, outputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._plan.outputs, outputs, strict=True))


class PieceExecutor(Executor):
    """An executor that takes and gives what the pieces do, even where they have a fixed cache."""

    _hides_cache = False


def _release(resources: ExitStack, process: int) -> None:
    """Closes the resources. A forked child leaves that to its parent, which still uses the files and actors."""
    if _process_id() == process:
        resources.close()
    else:
        # Freeing a session would wait for threads that the child lacks. A frozen cycle isn't freed even at exit.
        cycle: list[object] = [resources]
        cycle.append(cycle)
        gc.freeze()


def _check_options(fuser: str | None, executor: str, engine: str, trace: object, ray_address: str | None) -> None:
    check_choice("fuser", fuser or "default", run_settings.FUSERS)
    check_choice("executor", executor, run_settings.EXECUTORS)
    check_choice("engine", engine, run_settings.ENGINES)
    if trace is not None and executor not in ("default", "profiling"):
        raise InputError("bad-option", f"The {executor} executor writes no trace. Use the profiling one.", "trace")
    if ray_address is not None and engine != "ray":
        raise InputError("bad-option", "A Ray address needs the ray engine. Add --engine ray.", "ray_address")


def _ray_engine(bundle: Bundle, options: EngineOptions, address: str | None) -> Engine:
    try:
        from partita.execution.ray_engine.driver import RayEngine
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "ray":
            raise
        message = "The ray engine needs Ray. Run `pip install '.[ray]'` in a clone of Partita, or install ray[client]."
        raise InputError("missing-extra", message, "engine") from None
    return RayEngine(bundle, options, address)


def _report(trace: Trace, path: Path, show: Callable[[str], object]) -> None:
    if table := trace.table():
        trace.write(path)
        show(f"{table}\nWrote {path}, which Perfetto opens.")
