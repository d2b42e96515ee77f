"""Reads the layers' times that TensorRT's trtexec writes with --exportProfile."""

import re
from typing import Any

from partita.execution.profiler.kernels import Kernel, Run, checked_ms

TRTEXEC = "trtexec"

# A layer lists its nodes: "conv + relu", "left || right", "PWN(PWN(sigmoid), mul)". A copy names the layer it serves.
_SEPARATORS = re.compile(r"^Reformatting CopyNode for \w+ Tensor \d+ to |PWN\(|\)|, | ?\+ ?| \|\| ")
# The layers that TensorRT's graph compiler makes list few of their nodes, or none.
_COMPILED = re.compile(r"ForeignNode\[|^__my[el]")


def is_layer_profile(entries: list[Any]) -> bool:
    """Whether it starts with the count of runs, as trtexec's does."""
    return bool(entries) and entries[0].keys() == {"count"}


def layers_of(entries: list[Any]) -> Run:
    layers = []
    for index, entry in enumerate(entries[1:]):
        name = entry["name"]
        ms = checked_ms(entry["medianMs"] if "medianMs" in entry else entry["averageMs"])
        is_compiled = bool(_COMPILED.search(name))
        parts = [] if is_compiled else _SEPARATORS.split(name)
        # A node without a name is called after its output.
        nodes = tuple(part.removeprefix("node_of_") for part in parts if part)
        layers.append(Kernel(name, "", TRTEXEC, ms, index=str(index), listed_nodes=nodes, is_compiled=is_compiled))
    return layers
