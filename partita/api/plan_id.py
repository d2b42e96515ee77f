"""A plan's id: a hash of all that shapes it, so that the same id means the same bytes."""

import hashlib
import importlib.util
import json
import os
import platform
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from partita.api.options import Options
from partita.basics.options.parsing import options_json
from partita.devices.spec import DeviceList
from partita.partitioners.registry import Strategy, find_strategy
from partita.planning.plan import Plan
from partita.runtime.provider_options import TrustedOptions

_ID_DIGITS = 32
_LIBRARIES = ("highspy", "networkx", "numpy", "onnx", "protobuf", "pydantic")


def request_id(model_digest: str, devices: DeviceList, options: Options, strategy: Strategy | None = None) -> str:
    """The id of the plan that this request gives. Where that isn't certain, the id is made from it."""
    settings = options_json(Options, options | {"samples": []})
    settings["samples"] = [sample.digest for sample in options["samples"]]
    # A plug-in is known by its source, wherever its file lies.
    name = options["partitioner"]
    settings["partitioner"] = (strategy or find_strategy(name)).version or name
    if options["rewrite"]:
        # Imported here, since it takes onnx along.
        from partita.rewrites.installed_rules import installed_rules_version

        settings["rewrite"] = installed_rules_version()
    # As text, since the order of an option's entries shows in the plan.
    return _hashed(model_digest, devices.model_dump(mode="json"), json.dumps(settings), _software())


def request_key(request: str, devices: DeviceList, given: TrustedOptions) -> str:
    """The key under which a server looks for a stored plan, before it has asked any provider.

    A plan's id covers the providers' answers. The key covers what decides them: their versions and options.
    """
    if not any(device.ask_provider for device in devices.devices):
        return request
    # These folders' names hold the versions. They are read anew, since each plan starts its provider anew.
    installed = sorted(path.name for entry in sys.path for path in Path(entry).glob("onnxruntime*.dist-info"))
    return _hashed(request, installed, given.by_device)


def result_id(request: str, plan: Plan) -> str:
    """The id of a plan that its request doesn't determine, as under a deadline or with a caller's strategy object."""
    return _hashed(request, plan.model_dump(mode="json"))


def measured_id(request: str, plan: Plan) -> str:
    """The id of a plan whose accuracy was measured. Another processor rounds otherwise, and may get other figures."""
    return _hashed(request, plan.model_dump(mode="json", include={"accuracy", "rewrites"}))


def _hashed(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:_ID_DIGITS]


@cache
def _software() -> str:
    """A hash of Partita's own source, which changes more often than its version, and of its libraries' versions."""
    # onnxruntime comes under many names, such as onnxruntime-gpu, and its first file states its version.
    runtime = importlib.util.find_spec("onnxruntime")
    digest = hashlib.sha256(Path(runtime.origin).read_bytes() if runtime and runtime.origin else b"")
    digest.update(repr((sys.version_info[:2], platform.machine(), *map(version, _LIBRARIES))).encode())
    # In a checkout, some subpackages are links.
    for folder, inner, names in os.walk(Path(__file__).parents[1], followlinks=True):
        # Compiled or not, the search gives the same plans.
        inner[:] = sorted(set(inner) - {"__pycache__", "_built"})
        for name in sorted(names):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()
