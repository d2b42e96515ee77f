"""The types that a device computes in, and those of the known providers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from partita.runtime.provider_spellings import is_on
from partita.runtime.runtime_settings import Runtime, short_name

NumberType = Literal["float16", "bfloat16", "float32", "int32", "int64"]
_NARROW = ("float16", "bfloat16", "int32")
COARSE_TABLES = "coarse tables"
"""Among the types that are emulated, it says that an activation after a product comes from a coarse table."""


def _one_of_each_kind(types: list[NumberType]) -> list[NumberType]:
    for kind, word in (("float", "floats"), ("int", "integers")):
        if len(given := sorted({name for name in types if kind in name})) > 1:
            raise ValueError(f"names both {given[0]} and {given[1]} for {word}. Keep the narrower one.")
    return sorted(set(types))


def _lower_case(name: object) -> object:
    return name.lower() if isinstance(name, str) else name


ComputesIn = Annotated[list[Annotated[NumberType, BeforeValidator(_lower_case)]], AfterValidator(_one_of_each_kind)]
"""At most one type for floats, and one for integers."""


def narrowed_types(computes_in: Iterable[str]) -> tuple[str, ...]:
    """The types that count as narrow. float32 doesn't, since it is what accuracy is measured against."""
    return tuple(name for name in _NARROW if name in computes_in)


def narrows_floats(computes_in: Iterable[str]) -> bool:
    return any("float" in name for name in narrowed_types(computes_in))


def emulated_types(computes_in: Iterable[str], runtime: Runtime) -> tuple[str, ...]:
    """The narrow types, with `COARSE_TABLES` where the device may be Qualcomm's NPU: no other provider is named."""
    types = narrowed_types(computes_in)
    may_be_qnn = runtime.is_cpu or short_name(runtime.provider) == "qnn"
    return (*types, COARSE_TABLES) if may_be_qnn and "float16" in types else types


def _qnn(options: Mapping[str, str]) -> ComputesIn:
    """The NPU has no float32 arithmetic, whatever enable_htp_fp16_precision says."""
    if options.get("backend_type", "htp") != "htp":
        return ["int32"]
    return ["bfloat16" if is_on(options, "htp_bf16_enable") else "float16", "int32"]


def _coreml(options: Mapping[str, str]) -> ComputesIn:
    """An ML Program keeps its types. The default format runs in float16 on the GPU and the Neural Engine."""
    keeps_floats = options.get("ModelFormat") == "MLProgram" or options.get("MLComputeUnits") == "CPUOnly"
    return ["int32"] if keeps_floats else ["float16", "int32"]


def _openvino(options: Mapping[str, str]) -> ComputesIn:
    """The NPU has only FP16, which is also the GPU's default. device_type may list several, as in HETERO:GPU,CPU."""
    processors = options.get("device_type", "CPU")
    has_gpu = "GPU" in processors or processors == "AUTO"
    if "NPU" in processors or (has_gpu and options.get("precision", "FP16") == "FP16"):
        return ["float16", "int32"]
    return ["int32"]


def _tensorrt(options: Mapping[str, str]) -> ComputesIn:
    if is_on(options, "trt_fp16_enable"):
        return ["float16"]
    return ["bfloat16"] if is_on(options, "trt_bf16_enable") else []


_PROVIDERS: dict[str, Callable[[Mapping[str, str]], ComputesIn]] = {
    "qnn": _qnn,
    "coreml": _coreml,
    "openvino": _openvino,
    "tensorrt": _tensorrt,
    "migraphx": lambda options: ["float16"] if is_on(options, "migraphx_fp16_enable") else [],
    "webgpu": lambda _: ["int32"],
}


def provider_computes_in(runtime: Runtime) -> ComputesIn | None:
    """What a provider narrows to under the runtime's options, or None if the provider isn't known."""
    known = _PROVIDERS.get(short_name(runtime.provider))
    if known is None:
        return None
    # Instances may be different processors, and any of them may get a node.
    return max((known(runtime.options | own) for own in runtime.instance_options or [{}]), key=len)
