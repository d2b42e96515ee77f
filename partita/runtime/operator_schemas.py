"""onnxruntime's own operator schemas, such as those of `com.microsoft`.

It has no public list of them, so this is the one place that reaches into its native module.
"""

from functools import cache
from typing import Any


@cache
def runtime_schemas() -> list[Any]:
    """The schemas, oldest first, or none if the build leaves them out. Only an unusual operator pays for the import."""
    try:
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
    except ImportError:
        return []
    return sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
