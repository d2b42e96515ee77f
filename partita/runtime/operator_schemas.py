"""onnxruntime's own operator schemas, such as those of `com.microsoft`, and its CPU kernels.

It has no public list of them, so this is the one place that reaches into its native module.
"""

from functools import cache
from typing import Any

# onnxruntime lists kernels by starting each provider of its build. That takes the GPU under CUDA, and crashes under
# OpenVINO, which has no kernels. It leaves Azure's out.
_SAFE_TO_LIST = frozenset({"CPUExecutionProvider", "AzureExecutionProvider"})


@cache
def runtime_schemas() -> list[Any]:
    """The schemas, oldest first, or none if the build leaves them out. Only an unusual operator pays for the import."""
    try:
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
    except ImportError:
        return []
    return sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)


@cache
def cpu_kernels() -> dict[tuple[str, str], list[Any]]:
    """The CPU provider's kernel definitions, by domain and operator, or none if the build can't list them safely."""
    import onnxruntime

    if not _SAFE_TO_LIST.issuperset(onnxruntime.get_available_providers()):
        return {}
    try:
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def
    except ImportError:
        return {}
    kernels: dict[tuple[str, str], list[Any]] = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            kernels.setdefault((kernel.domain, kernel.op_name), []).append(kernel)
    return kernels
