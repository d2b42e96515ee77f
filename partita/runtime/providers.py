"""Finds an execution provider, built in or a plug-in, and puts it into a session's options."""

import importlib
import pkgutil
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import Any

import onnxruntime as ort

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.runtime.provider_options import checked_options, filled_options
from partita.runtime.runtime_settings import Runtime, device_memory, short_name

_PLUG_IN_PREFIX = "onnxruntime_ep_"
_EXTRAS = ("qnn", "webgpu")
# Each of these installs into the folder `onnxruntime`, so the last one wins.
_FLAVOURS = {
    "onnxruntime": (),
    "onnxruntime-gpu": ("cuda", "tensorrt"),
    "onnxruntime-openvino": ("openvino",),
    "onnxruntime-directml": ("dml",),
    "onnxruntime-migraphx": ("migraphx",),
    "onnxruntime-rocm": ("rocm",),
}
_QNN_HARDWARE = {"htp": "NPU", "gpu": "GPU", "cpu": "CPU"}
_REGISTERING = threading.Lock()
_WEBGPU_LOCK = threading.RLock()


@dataclass(frozen=True)
class Provider:
    name: str
    """onnxruntime's name for it, such as `QNNExecutionProvider`."""
    package: ModuleType | None = None
    """The plug-in's Python package."""

    @property
    def version(self) -> str:
        """The plug-in's version, or onnxruntime's for a provider that is built in."""
        if self.package is None:
            return str(ort.__version__)
        return str(getattr(self.package, "__version__", None) or self._devices()[0].ep_metadata.get("version", ""))

    @property
    def sdk(self) -> str | None:
        """The version of the vendor's SDK, where the plug-in states it."""
        return getattr(getattr(self.package, "build_and_package_info", None), "qnn_version", None)

    def is_simulated(self, options: dict[str, str]) -> bool:
        """Whether a plug-in found none of its hardware, and stands in for it on the CPU."""
        if not self._is_plug_in() or short_name(self.name) == "openvino":
            return False
        return bool(self._device(options).device.type == ort.OrtHardwareDeviceType.CPU)

    def add_to(self, session_options: Any, options: dict[str, str]) -> list[tuple[str, dict[str, str]]] | None:
        """Returns `InferenceSession`'s `providers`, which is how a built-in provider is chosen."""
        if not self._is_plug_in():
            return [(self.name, filled_options(self.name, options))]
        device = self._device(options)
        options = filled_options(self.name, options)
        if short_name(self.name) != "qnn":
            options.pop("device_id", None)
        elif self.package and options.get("backend_type") in _QNN_HARDWARE:
            options["backend_path"] = getattr(self.package, f"get_qnn_{options.pop('backend_type')}_path")()
        if short_name(self.name) == "openvino":
            options.pop("device_type", None)
        session_options.add_provider_for_devices([device], options)
        return None

    def _devices(self) -> list[Any]:
        return [device for device in ort.get_ep_devices() if device.ep_name == self.name]

    def _is_plug_in(self) -> bool:
        """Whether it is a plug-in: an installed package, or a library that the program registered itself."""
        return self.package is not None or any("library_path" in each.ep_metadata for each in self._devices())

    def _device(self, options: dict[str, str]) -> Any:
        devices = self._devices()
        if short_name(self.name) == "qnn":
            # Its `device_id` is its own, and its backend says which hardware is meant.
            wanted = _QNN_HARDWARE.get(options.get("backend_type", "htp"))
            return next((each for each in devices if each.device.type.name == wanted), devices[0])
        if short_name(self.name) == "openvino" and "device_type" in options:
            devices = _openvino_devices(devices, options["device_type"])
        by_id = {str(index): device for index, device in enumerate(devices)}
        if (chosen := options.get("device_id", "0")) not in by_id:
            message = f"{self.name} has no device_id {quoted(chosen)} on this machine, only {listed(list(by_id))}."
            raise InputError("missing-provider", message, "devices")
        return by_id[chosen]


def _openvino_devices(devices: list[Any], device_type: str) -> list[Any]:
    """The devices that `device_type` means. OpenVINO's plug-in ignores that option, and uses the device it is given."""
    names = [each.ep_metadata.get("ov_device", each.device.type.name) for each in devices]
    # OpenVINO calls a lone GPU "GPU", and several "GPU.0", "GPU.1" and so on.
    meant = [
        each
        for each, name in zip(devices, names, strict=True)
        if device_type in (name, f"{name}.0", name.partition(".")[0])
    ]
    if not meant:
        message = (
            f"OpenVINO's plug-in has no device_type {quoted(device_type)} on this machine, only {listed(names)}. "
            "Choose one of those, or install the device's driver."
        )
        raise InputError("missing-provider", message, "devices")
    return meant


def find_provider(name: str) -> Provider:
    """The provider that is written as `cuda` or `CUDAExecutionProvider`. A plug-in is loaded on first use."""
    with _REGISTERING:
        return _found(short_name(name))


def is_simulated(runtime: Runtime) -> bool:
    return find_provider(runtime.provider).is_simulated(checked_options(runtime))


def add_providers(session_options: Any, providers: Mapping[str, dict[str, str]]) -> list[Any] | None:
    """Adds providers in turn. Returns `InferenceSession`'s `providers`, which can't be mixed with plug-ins."""
    found = {find_provider(name): options for name, options in providers.items()}
    if not any(provider._is_plug_in() for provider in found):
        return [*((provider.name, options) for provider, options in found.items()), "CPUExecutionProvider"]
    for provider, options in found.items():
        if provider.add_to(session_options, options):
            session_options.add_provider(provider.name, options)
    return None


def provider_lock(provider: str) -> AbstractContextManager[object]:
    """A lock to hold while using the provider. WebGPU's sessions share a device that one thread at a time may use."""
    return _WEBGPU_LOCK if short_name(provider) == "webgpu" else nullcontext()


@cache
def _found(name: str) -> Provider:
    if device_memory(name) == "cuda":
        # pip puts CUDA and cuDNN where the system's loader doesn't look. This prints what it can't find.
        with redirect_stdout(sys.stderr):
            ort.preload_dlls()
    available: dict[str, str] = {short_name(provider): provider for provider in ort.get_available_providers()}
    if name == "cpu":
        return Provider(available[name])
    plug_ins = _installed_plug_ins()
    if name in plug_ins:
        return _registered(plug_ins[name])
    if name in available:
        return Provider(available[name])
    known = sorted({*available, *plug_ins})
    message = f"This onnxruntime has no execution provider {quoted(name)}, only {listed(known, 20)}."
    raise InputError("missing-provider", f"{message}{did_you_mean(name, known)} {_how_to_get(name)}", "devices")


def _installed_plug_ins() -> dict[str, str]:
    """Each plug-in's package, by its provider. Nothing else is imported, since the name may come from a request."""
    return {
        short_name(module.name.removeprefix(_PLUG_IN_PREFIX).removeprefix("onnxruntime_")): module.name
        for module in pkgutil.iter_modules()
        if module.name.startswith(_PLUG_IN_PREFIX) or module.name == "onnxruntime_qnn"
    }


def _registered(package_name: str) -> Provider:
    try:
        package = importlib.import_module(package_name)
        provider = Provider(package.get_ep_name(), package)
        if not provider._devices():
            ort.register_execution_provider_library(provider.name, package.get_library_path())
    except Exception as error:
        message = f"Can't load the plug-in {package_name}: {quoted(str(error), 600)}. Install it again."
        raise InputError("missing-provider", message, "devices") from None
    if not provider._devices():
        ort.unregister_execution_provider_library(provider.name)
        message = (
            f"{provider.name} found no device on this machine. Install the device's driver: see docs/providers.md."
        )
        raise InputError("missing-provider", message, "devices")
    return provider


def _how_to_get(name: str) -> str:
    installed = [flavour for flavour in _FLAVOURS if any(metadata.distributions(name=flavour))]
    needed = next((flavour for flavour, providers in _FLAVOURS.items() if name in providers), None)
    if name in _EXTRAS:
        return f"Run `pip install '.[{name}]'` in a clone of Partita."
    if len(installed) > 1:
        return (
            f"{' and '.join(installed)} are installed over each other, and only the last one works. "
            f"Run `pip uninstall -y {' '.join(installed)}`, and then `pip install {needed or installed[-1]}`."
        )
    if needed and needed not in installed:
        return f"Run `pip uninstall -y {' '.join(installed) or 'onnxruntime'}`, and then `pip install {needed}`."
    return "Install a build or a plug-in that has it, or change runtime.provider."
