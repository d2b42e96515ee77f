"""A plan's id: a hash of all that shapes it, so that the same id means the same bytes."""

import hashlib
import importlib.util
import json
import os
import platform
import sys
from functools import cache
from pathlib import Path

from partita.api.options import Options
from partita.devices.cost_tables import CostLayers
from partita.devices.spec import DeviceList
from partita.partitioners.registry import Strategy, find_strategy
from partita.planning.plan import Plan

_ID_DIGITS = 32
# By the name that each is imported as, and the name of its distribution.
_LIBRARIES = {
    "google.protobuf": "protobuf",
    "highspy": "highspy",
    "networkx": "networkx",
    "numba": "numba",
    "numpy": "numpy",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
    "pydantic": "pydantic",
}


def request_id(
    model_digest: str, devices: DeviceList, options: Options, costs: CostLayers, strategy: Strategy | None = None
) -> str:
    """The id of the plan that this request gives. Under a deadline, `result_id` is."""
    settings = options.model_dump(mode="json")
    # A plug-in is known by its source, wherever its file lies.
    settings["partitioner"] = (strategy or find_strategy(options.partitioner)).version or options.partitioner
    if options.rewrite:
        # Imported here, since it takes NumPy along.
        from partita.rewrites.installed_rules import installed_rules_version

        settings["rewrite"] = installed_rules_version()
    return _hashed(model_digest, devices.model_dump(mode="json"), settings, costs.digest, _software())


def result_id(request: str, plan: Plan) -> str:
    """For a plan that its request does not settle: a search under a deadline, or a caller's own strategy object."""
    return _hashed(request, plan.model_dump(mode="json"))


def _hashed(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:_ID_DIGITS]


@cache
def _software() -> str:
    """Partita's own source, which changes more often than its version number, and its libraries' versions."""
    digest = hashlib.sha256(repr((sys.version_info[:2], platform.machine(), _library_versions())).encode())
    # In a checkout, some subpackages are links.
    for folder, inner, names in os.walk(Path(__file__).parents[1], followlinks=True):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(names):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


def _library_versions() -> list[str]:
    """From the names of the metadata folders beside each library, since importing or parsing them is slow.

    That also finds onnxruntime-gpu and the other builds of onnxruntime.
    """
    found = []
    for module, distribution in _LIBRARIES.items():
        spec = importlib.util.find_spec(module)
        if spec and spec.origin:
            site = Path(spec.origin).parents[1 + module.count(".")]
            pattern = f"{distribution}{'*' if module == 'onnxruntime' else '-*'}.dist-info"
            found += sorted(folder.name for folder in site.glob(pattern))
    return found
