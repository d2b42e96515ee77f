"""The one place that makes onnxruntime's sessions."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort

from partita.basics.errors import InputError, PartitaError, printable, quoted
from partita.runtime.native_output import printing_to_stderr
from partita.runtime.provider_options import checked_options
from partita.runtime.providers import add_providers, find_provider, provider_lock
from partita.runtime.runtime_settings import Fuser, Runtime
from partita.runtime.session_config import session_config

__all__ = ["cause_of", "open_session", "ort", "run_options", "usable_cores"]

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# Errors come back as exceptions. Logged as well, they would show twice.
_FATAL_ONLY = 4
CGROUP = Path("/sys/fs/cgroup")
# The files with the CPU quota and its period, in cgroups version 2 and in version 1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_LINE = re.compile(
    r"/\S+\.(?:cc|cpp|h):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? )?"
)


def usable_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            if quota > 0:
                return max(1, min(cores, round(quota / period)))
    return cores


def _session_options(runtime: Runtime, alone: bool, disabled: Sequence[str]) -> Any:
    """The options for a piece, which shares cores and memory with many others; or, if `alone`, onnxruntime's own."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = runtime.threads or usable_cores()
    if runtime.fuser in _LEVELS:
        options.graph_optimization_level = _LEVELS[runtime.fuser]
    for key, value in session_config(runtime, disabled).items():
        options.add_session_config_entry(key, value)
    if not runtime.is_cpu:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not alone:
        _share_the_machine(options)
    return options


def _share_the_machine(options: Any) -> None:
    # A pool that spins after its piece has ended takes the cores from the next piece. Within a piece, spinning pays.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # That acts only as a run ends. A new pool spins too, by default for tens of milliseconds, which slows loading.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    # An arena for each piece would keep that piece's peak for good, so memory would be the sum of all peaks.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False


def keep_memory(options: Any, as_pattern: bool = True) -> None:
    """Lets a piece keep its buffers from one run to the next, which makes small operators 8% faster."""
    options.enable_cpu_mem_arena = True
    # The second run allocates the pattern as one block, beside all that the arena kept from the first.
    options.enable_mem_pattern = as_pattern


def never_prepack(options: Any) -> None:
    """Makes a MatMul read its weight where it lies, and not from a copy in the order that its kernel likes best."""
    options.add_session_config_entry("session.disable_prepacking", "1")


def never_spin(options: Any) -> None:
    """Keeps idle threads from spinning, which would take shared cores from threads that have work."""
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")


def reuse_no_buffers(options: Any) -> None:
    """onnxruntime hands a buffer on by the shapes that it infers, and fails where one of those is wrong."""
    options.enable_mem_reuse = False


def forbid_cpu(options: Any) -> None:
    """Makes a session fail to open if its provider declines any node."""
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")


def read_data_from(folder: str, options: Any) -> None:
    """Tells a session that is made from bytes where the model's external data is."""
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", path_text(folder))


def write_compiled(target: Path, options: Any) -> None:
    """Makes a session write its model as it starts, with an EPContext node for each part that its provider compiled.

    `ModelCompiler` does the same, but takes only some of the built-in providers.
    """
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_embed_mode", "0")
    options.add_session_config_entry("ep.context_file_path", str(target))
    options.add_session_config_entry("ep.context_model_external_initializers_file_name", rest_file(target))


def rest_file(compiled: Path) -> str:
    """The name of the file with the weights of a compiled model's other nodes, which the CPU runs."""
    return f"{compiled.stem}.rest.data"


def share_binary(is_last: bool, options: Any) -> None:
    """Makes a session compile into the binary of the sessions before it. The last one writes that binary."""
    options.add_session_config_entry("ep.share_ep_contexts", "1")
    options.add_session_config_entry("ep.stop_share_ep_contexts", str(int(is_last)))


def add_custom_ops(options: Any, libraries: Sequence[str | os.PathLike[str]]) -> None:
    for library in libraries:
        try:
            # A bare name would be looked for on the system's library path.
            options.register_custom_ops_library(str(Path(library).absolute()))
        except Exception as error:
            message = (
                f"Can't load the custom operators in {quoted(str(library))}: {cause_of(error)} "
                "Give a shared library that exports RegisterCustomOps."
            )
            raise InputError("bad-custom-ops", message, "custom_ops") from None


def open_session(
    model: Path | bytes,
    runtime: Runtime,
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    adjust: Callable[[Any], None] | None = None,
    alone: bool = False,
    disabled_optimizers: Sequence[str] = (),
) -> Any:
    """An `InferenceSession` on the runtime's provider. `adjust` may change the `SessionOptions`.

    `alone` is for a session that has the machine to itself. The CPU gets the nodes that the provider declines, and
    `assignment_of` tells which. If onnxruntime's optimizers make a model fail to load on the CPU, fewer are tried.
    """
    errors = []
    for settings, disabled in _optimizations_to_try(runtime, disabled_optimizers):
        try:
            return _new_session(model, settings, custom_ops, adjust, alone, disabled)
        except (MemoryError, PartitaError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower class.
            errors.append(error)
    raise errors[-1]


def slow_optimizers(runtime: Runtime, of_piece: Sequence[str] = ()) -> list[str]:
    """Those that the default fuser leaves out on the CPU: for every piece, and `of_piece`."""
    # The shapes that a piece declares allow this fusion, whose CPU kernel is slower than the two that it replaces.
    return ["SkipLayerNormFusion", *of_piece] if runtime.is_cpu and runtime.fuser == "default" else []


def _optimizations_to_try(runtime: Runtime, disabled: Sequence[str]) -> Iterator[tuple[Runtime, Sequence[str]]]:
    """The settings, and the optimizers to leave out, from the fastest to the safest."""
    disabled = [*slow_optimizers(runtime), *disabled]
    yield runtime, disabled
    # Another provider may compile for minutes before it fails, and does its own optimizing.
    if runtime.is_cpu:
        yield from safer_optimizations(runtime, disabled)


def safer_optimizations(runtime: Runtime, disabled: Sequence[str]) -> Iterator[tuple[Runtime, Sequence[str]]]:
    """What to try in turn, if onnxruntime's optimizers make a model fail to load on the CPU."""
    if runtime.fuser in ("none", "basic"):
        return
    # It turns an int8 zero point into uint8, and leaves the node's `output_dtype`, which opset 21 added, at int8.
    yield runtime, [*disabled, "QDQS8ToU8Transformer"]
    if runtime.fuser == "default":
        for level in ("basic", "none"):
            yield runtime.model_copy(update={"fuser": level}), disabled


def _new_session(
    model: Path | bytes,
    runtime: Runtime,
    custom_ops: Sequence[str | os.PathLike[str]],
    adjust: Callable[[Any], None] | None,
    alone: bool,
    disabled_optimizers: Sequence[str],
) -> Any:
    provider_options = checked_options(runtime)
    source = model if isinstance(model, bytes) else path_text(model)
    with provider_lock(runtime.provider), nullcontext() if runtime.is_cpu else printing_to_stderr():
        provider = find_provider(runtime.provider)
        options = _session_options(runtime, alone, disabled_optimizers)
        add_custom_ops(options, custom_ops)
        if adjust:
            adjust(options)
        providers = provider.add_to(options, provider_options)
        session = ort.InferenceSession(source, options, providers=providers, enable_fallback=0)
    # A provider whose own libraries are absent is listed as available, and then dropped with a mere warning.
    if provider.name not in session.get_providers():
        message = f"onnxruntime could not start {provider.name}. Install its libraries, or change runtime.provider."
        raise InputError("missing-provider", message, "devices")
    return session


def open_stock_session(
    model: Path | bytes, providers: Mapping[str, dict[str, str]], level: Fuser, adjust: Callable[[Any], None]
) -> Any:
    """A session with onnxruntime's own defaults, on these providers in turn and then the CPU, as an app opens it."""
    with ExitStack() as stack:
        stack.enter_context(printing_to_stderr() if providers else nullcontext())
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = _LEVELS[level]
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        adjust(options)
        for name in providers:
            stack.enter_context(provider_lock(name))
        by_name = add_providers(options, providers)
        source = model if isinstance(model, bytes) else path_text(model)
        return ort.InferenceSession(source, options, providers=by_name, enable_fallback=0)


def path_text(path: str | os.PathLike[str]) -> str:
    """A path as onnxruntime takes it."""
    try:
        return os.fspath(path).encode().decode()
    except UnicodeEncodeError:
        message = f"onnxruntime can't open {quoted(os.fspath(path))}, since the path is not UTF-8. Rename or move it."
        raise InputError("unusable-file", message) from None


def run_options() -> Any:
    """Quiet options for one request. Setting `terminate` on them stops its pieces at their next node."""
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def shrinking_options() -> Any:
    """Options for a run that fails before its first node, and only frees the unused blocks of the CPU's arena.

    An arena shrinks only as a run ends, and the outputs of a real one would keep their blocks.
    """
    options = run_options()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    options.terminate = True
    return options


def cause_of(error: BaseException) -> str:
    """onnxruntime's message as one sentence, without its status codes and C++ signatures."""
    text = " ".join(_SOURCE_LINE.sub("", _STATUS.sub("", str(error)[:4000])).split()) or type(error).__name__
    return f"{printable(text[:600]).rstrip('.')}."
