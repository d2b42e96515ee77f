"""Opens what `partita export` wrote, with onnxruntime alone. Copy it into your app."""

import json
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import onnxruntime as ort

LEVELS = {
    "disabled": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def open_export(
    session_file: str | Path,
    plug_ins: Iterable[ModuleType] = (),
    variant: str | None = None,
    options: ort.SessionOptions | None = None,
) -> ort.InferenceSession:
    """A session on the planned providers. `plug_ins` are their packages, such as `onnxruntime_qnn`."""
    file = json.loads(Path(session_file).read_text("utf-8"))
    # An older onnxruntime would ignore the settings that it doesn't know, and with them the plan.
    if _release(ort.__version__) < _release(file["min_onnxruntime"]):
        raise RuntimeError(f"The model needs onnxruntime {file['min_onnxruntime']} or later.")
    models = [model["file"] for model in file["models"] if variant in (None, model["variant"])]
    if not models:
        raise ValueError(f"{session_file} has no variant {variant}.")
    for package in plug_ins:
        if not _devices(package.get_ep_name()):
            ort.register_execution_provider_library(package.get_ep_name(), package.get_library_path())

    options = options or ort.SessionOptions()
    options.graph_optimization_level = LEVELS[file["graph_optimization_level"]]
    options.intra_op_num_threads = file["intra_op_num_threads"]
    for key, value in file["session_config"].items():
        options.add_session_config_entry(key, value)
    for provider in file["providers"]:
        _add_provider(options, provider["name"], dict(provider["options"]))
    session = ort.InferenceSession(Path(session_file).with_name(models[0]), options, enable_fallback=False)
    # onnxruntime only warns of a provider that fails to start.
    if missing := {provider["name"] for provider in file["providers"]} - set(session.get_providers()):
        raise RuntimeError(f"onnxruntime could not start {', '.join(sorted(missing))}.")
    return session


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


def _devices(provider: str) -> list[ort.OrtEpDevice]:
    """The devices of a plug-in. A provider that is built in has none."""
    return [each for each in ort.get_ep_devices() if each.ep_name == provider and "library_path" in each.ep_metadata]


def _add_provider(session: ort.SessionOptions, name: str, options: dict[str, str]) -> None:
    if devices := _devices(name):
        session.add_provider_for_devices([_take_device(devices, options)], options)
    elif name in ort.get_available_providers():
        session.add_provider(name, options)
    else:
        raise RuntimeError(f"onnxruntime has no provider {name}, or no device for it. Give its plug-in.")


def _take_device(devices: list[ort.OrtEpDevice], options: dict[str, str]) -> ort.OrtEpDevice:
    """The device that the options mean. The options that only choose it are taken out."""
    if devices[0].ep_name == "QNNExecutionProvider":
        # Its backend says which hardware is meant. Its simulator has only a CPU.
        wanted = options.get("backend_type", "htp").replace("htp", "npu").upper()
        return next((each for each in devices if each.device.type.name == wanted), devices[0])
    if kind := options.pop("device_type", None):
        # OpenVINO calls a lone GPU "GPU", and several "GPU.0", "GPU.1" and so on.
        names = {each: each.ep_metadata.get("ov_device", "") for each in devices}
        devices = [each for each, name in names.items() if kind in (name, f"{name}.0", name.partition(".")[0])]
    number = int(options.pop("device_id", "0"))
    if number >= len(devices):
        raise RuntimeError("The plug-in has no device with that device_id or device_type on this machine.")
    return devices[number]
