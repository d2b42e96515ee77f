"""Presets: the operator lists that the installed onnxruntime package ships."""

import importlib.util
from functools import cache
from pathlib import Path

import yaml

from partita.basics.errors import InputError, quoted
from partita.devices.op_lists import parse_op_list
from partita.devices.spec import OpRule, preset_hint

_LISTS = {
    "nnapi": "nnapi_supported_ops.md",
    "coreml-mlprogram": "coreml_supported_mlprogram_ops.md",
    "coreml-neuralnetwork": "coreml_supported_neuralnetwork_ops.md",
}
_FILE = """\
# The {name} preset, written out from onnxruntime's {source}.
# Devices are in priority order, and the last is the fallback.
devices:
  - name: {name}
    # These depend on your hardware, so the preset leaves them out. The figures only show the form.
    # static_shapes_only: true
    # gflops: 2000
    # memory_gb_per_s: 50
    # launch_ms: 0.05
    # link: {{gb_per_s: 8, latency_ms: 0.01}}
    ops:
{ops}
  - name: cpu
    ops: "*"
"""


@cache
def preset_ops(name: str) -> tuple[str | OpRule, ...]:
    if name not in _LISTS:
        raise InputError("unknown-preset", f"There is no preset {quoted(name)}.{preset_hint(name)}", "devices")
    # Finding a top-level package doesn't import it.
    package = importlib.util.find_spec("onnxruntime")
    for folder in (package and package.submodule_search_locations) or []:
        path = Path(folder, "tools", "mobile_helpers", _LISTS[name])
        if path.is_file():
            return tuple(parse_op_list(path.read_text(encoding="utf-8"), path.name))
    message = f"The {name} preset needs tools/mobile_helpers/{_LISTS[name]}, which the installed onnxruntime lacks."
    raise InputError("missing-preset", f"{message} Install onnxruntime from PyPI, or list the ops.", "devices")


def preset_file(name: str) -> str:
    """A YAML devices file to start from. Unedited, it means the same as the preset's name."""
    ops = "\n".join(f"      - {_written(entry)}" for entry in preset_ops(name))
    return _FILE.format(name=name, source=_LISTS[name], ops=ops)


def _written(entry: str | OpRule) -> str:
    if isinstance(entry, str):
        return entry
    fields = entry.model_dump(exclude_defaults=True)
    return yaml.safe_dump(fields, default_flow_style=True, sort_keys=False, width=1000).strip()
