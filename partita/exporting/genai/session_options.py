"""The session of each stage, as onnxruntime-genai spells it."""

from collections.abc import Mapping, Sequence
from typing import Any

from partita.basics.errors import InputError, listed, quoted
from partita.execution.piece_settings import PieceSettings
from partita.exporting.providers import session_provider
from partita.runtime.runtime_settings import Fuser, Runtime, short_name
from partita.runtime.session_config import session_config
from partita.runtime.sessions import slow_optimizers

NO_FALLBACK = "session.disable_cpu_ep_fallback"
LEVELS: dict[Fuser, str] = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
# genai's other providers expect to be those of the whole decoder, and to hold its cache.
_PROVIDERS = {
    "coreml": "CoreML",
    "cuda": "cuda",
    "openvino": "OpenVINO",
    "qnn": "QNN",
    "vitisai": "VitisAI",
    "webgpu": "WebGPU",
    "xnnpack": "XNNPACK",
}
_OTHER_WAY = "Or ship the bundle, and run its pieces as examples/cpp does."


def check_stage_providers(runtimes: Mapping[str, Runtime]) -> None:
    """Refuses an instance whose stages genai couldn't run, or would run on other hardware than the plan's."""
    for name, runtime in runtimes.items():
        if not runtime.is_cpu and (problem := _problem(runtime)):
            raise InputError("not-exportable", f"{quoted(name)} can't be a stage. {problem} {_OTHER_WAY}", "bundle")


def _problem(runtime: Runtime) -> str | None:
    provider = short_name(runtime.provider)
    if provider not in _PROVIDERS:
        known = listed(["cpu", *_PROVIDERS], len(_PROVIDERS) + 1)
        return f"Its provider is {quoted(provider)}, and a stage can have only {known}. Partition for one of those."
    options = session_provider(runtime).options
    if provider != "qnn" and options.get("device_id", "0") != "0":
        return "onnxruntime-genai takes a plug-in's first device, whatever device_id says. Partition for one GPU."
    if provider == "openvino" and "device_type" not in options:
        return "Without a device_type, onnxruntime-genai runs OpenVINO on the CPU. Set that in runtime.options."
    return None


def piece_options(
    runtime: Runtime, settings: PieceSettings, faulty_optimizers: Sequence[str], has_declined: bool
) -> dict[str, Any]:
    """Unless the provider `has_declined` nodes here already, the stage fails to load where it declines any."""
    slow = slow_optimizers(runtime, settings.slow_fusions)
    options: dict[str, Any] = {"provider_options": [], **session_config(runtime, [*slow, *faulty_optimizers])}
    # A pool that spins after its stage has ended takes the cores from the next one.
    options["session.force_spinning_stop"] = "1"
    if threads := runtime.threads if settings.has_pool else 1:
        options["intra_op_num_threads"] = threads
    if runtime.fuser in LEVELS:
        options["graph_optimization_level"] = LEVELS[runtime.fuser]
    if not settings.prepacks:
        options["session.disable_prepacking"] = "1"
    if not runtime.is_cpu:
        options["provider_options"] = [{_PROVIDERS[short_name(runtime.provider)]: session_provider(runtime).options}]
        options[NO_FALLBACK] = str(int(not has_declined))
    return options
