"""How each provider's options say the same things: true and false, and which GPU to use."""

import re
from collections.abc import Mapping

from partita.runtime.runtime_settings import short_name

# The options that take only "true" and "false". These providers' other options take 1 as a number.
_WORD_BOOLEANS = {
    "tensorrt": r"""trt_(\w+_enable | dump_\w+ | force_\w+ | detailed_build_log | engine_hw_compatible
        | int8_use_native_calibration_table | layer_norm_fp32_fallback)""",
    "openvino": r"(enable|disable)_\w+",
    "dml": r"(enable|disable)_\w+",
    "acl": r"enable_fast_math",
}
# These take only 1 and 0. Core ML reads "true" as false, and says nothing.
_DIGIT_BOOLEANS = ("coreml", "qnn", "webgpu")
_GPUS_BY_DEVICE_ID = ("cuda", "tensorrt", "nvtensorrtrtx", "dml", "migraphx", "rocm")
_TRUTHS = {"1": True, "true": True, "0": False, "false": False}


def is_on(options: Mapping[str, str], key: str) -> bool:
    return _TRUTHS.get(options.get(key, "").lower(), False)


def with_spelled_booleans(provider: str, options: Mapping[str, str]) -> dict[str, str]:
    """The options, with each boolean written as the provider reads it."""
    provider, spelled = short_name(provider), dict(options)
    for key, value in options.items():
        if (truth := _TRUTHS.get(value.lower())) is None:
            continue
        if provider in _DIGIT_BOOLEANS:
            spelled[key] = "1" if truth else "0"
        elif provider in _WORD_BOOLEANS and re.fullmatch(_WORD_BOOLEANS[provider], key, re.VERBOSE):
            spelled[key] = "true" if truth else "false"
    return spelled


def gpu_option(provider: str, options: Mapping[str, str], number: int) -> dict[str, str]:
    """The option that chooses the GPU of this number. It is empty if `options` choose one, or the provider has none."""
    provider = short_name(provider)
    if provider == "openvino":
        is_open = options.get("device_type") == "GPU" and "device_id" not in options
        return {"device_type": f"GPU.{number}"} if is_open else {}
    # A Jetson has one GPU, and beside it several accelerators that TensorRT calls DLA cores.
    key = "trt_dla_core" if is_on(options, "trt_dla_enable") else "device_id"
    return {key: str(number)} if provider in _GPUS_BY_DEVICE_ID and key not in options else {}
