"""Which provider options a file or a request is trusted with, and `--provider-option`, which gives the others.

An option can name a library to load, a file to write or an address in memory. So a `Runtime`, which may come from
anyone, is held to a list of options that are known to be none of these. It imports no onnxruntime.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.runtime.provider_spellings import with_spelled_booleans
from partita.runtime.runtime_settings import Runtime, TrustedRuntime, short_name

ProviderOption = str | Sequence[str] | Mapping[str, object]
"""The keyword `provider_option`: `["npu.KEY=VALUE"]`, or `{"npu.KEY": VALUE}`."""

_CUDA = """device_id gpu_mem_limit arena_extend_strategy cudnn_conv_algo_search cudnn_conv_use_max_workspace
    cudnn_conv1d_pad_to_nc1d do_copy_in_default_stream enable_skip_layer_norm_strict_mode prefer_nhwc use_tf32
    sdpa_kernel fuse_conv_bias"""
_HARMLESS = {
    "qnn": """backend_type soc_model htp_arch device_id vtcm_mb htp_performance_mode qnn_context_priority
        rpc_control_latency htp_graph_finalization_optimization_mode enable_htp_fp16_precision htp_bf16_enable
        offload_graph_io_quantization enable_htp_spill_fill_buffer""",
    "webgpu": """device_id preferredLayout enableInt64 powerPreference storageBufferCacheMode uniformBufferCacheMode
        queryResolveBufferCacheMode defaultBufferCacheMode maxStorageBufferBindingSize""",
    "cuda": _CUDA,
    "tensorrt": """device_id trt_fp16_enable trt_bf16_enable trt_int8_enable trt_max_workspace_size trt_dla_enable
        trt_dla_core trt_max_partition_iterations trt_min_subgraph_size trt_builder_optimization_level
        trt_sparsity_enable trt_layer_norm_fp32_fallback trt_auxiliary_streams""",
    "coreml": """ModelFormat MLComputeUnits RequireStaticInputShapes EnableOnSubgraphs SpecializationStrategy
        AllowLowPrecisionAccumulationOnGPU""",
    "openvino": "device_type precision num_of_threads num_streams model_priority disable_dynamic_shapes",
    "dml": "device_id performance_preference device_filter",
    "migraphx": "device_id migraphx_fp16_enable",
    "xnnpack": "intra_op_num_threads",
}
_PLAIN_VALUE = re.compile(r"[\w.,:+-]{1,64}", re.ASCII)
# QNN's other backends, `saver` and `ir`, write files.
_CHOICES = {("qnn", "backend_type"): ("htp", "gpu", "cpu")}


@dataclass(frozen=True)
class TrustedOptions:
    """What `--provider-option` gave, by the name of a device or of one instance."""

    by_device: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: ProviderOption | None, devices: Collection[str] | None = None) -> Self:
        """`devices` are the names that may be used. A server, which can't know them beforehand, gives None."""
        by_device: dict[str, dict[str, str]] = {}
        for target, value in _entries(given):
            # Both a device's name and a key may have dots.
            owners = [name for name in devices or () if target.startswith(f"{name}.")]
            device = max(owners, key=len, default=target.partition(".")[0])
            key = target[len(device) + 1 :].strip()
            if not (device and key):
                raise _unreadable(f"{target}={value}")
            if devices is not None and not owners:
                hint = did_you_mean(device, devices) or f" The devices are {listed(sorted(devices))}."
                message = f"A provider option is for {quoted(device)}, which is no device.{hint}"
                raise InputError("bad-option", message, "provider_option")
            by_device.setdefault(device, {})[key] = value
        return cls(by_device)

    def onto(self, runtime: Runtime, *names: str) -> Runtime:
        """`runtime` with the options that were given for these names: a device's, and then its instance's."""
        options = {key: value for name in names for key, value in self.by_device.get(name, {}).items()}
        return with_trusted(runtime, options) if options else runtime


def with_trusted(runtime: Runtime, options: Mapping[str, str]) -> Runtime:
    """`runtime` with more options, which must not come from a file or a request."""
    earlier = runtime.trusted_options if isinstance(runtime, TrustedRuntime) else {}
    return TrustedRuntime(**{**dict(runtime), "trusted_options": {**earlier, **options}})


def _entries(given: ProviderOption | None) -> Iterator[tuple[str, str]]:
    """Each DEVICE.KEY with its value as text, which is all that providers take."""
    if isinstance(given, Mapping):
        for target, value in given.items():
            yield str(target), str(int(value) if isinstance(value, bool) else value)
        return
    if given is None:
        return
    for entry in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        target, equals, text = str(entry).partition("=")
        if not equals:
            raise _unreadable(target)
        yield target, text


def _unreadable(entry: str) -> InputError:
    message = f"Write a provider option as DEVICE.KEY=VALUE, such as npu.vtcm_mb=8, not {quoted(entry)}."
    return InputError("bad-option", message, "provider_option")


def options_for(devices: Collection[str], given: Sequence[str]) -> list[str]:
    """The server's options that are for one request's devices."""
    return [entry for entry in given if entry.startswith(tuple(f"{name}." for name in devices))]


def harmless_options(provider: str) -> list[str]:
    return _HARMLESS.get(short_name(provider), "device_id").split()


def checked_options(runtime: Runtime) -> dict[str, str]:
    """The options to give the provider. Refuses one that is neither harmless nor replaced by a trusted one."""
    provider = short_name(runtime.provider)
    trusted = runtime.trusted_options if isinstance(runtime, TrustedRuntime) else {}
    harmless = harmless_options(provider)
    options = runtime.of_instance(0).options
    for key, value in options.items():
        if key not in trusted and not _is_harmless(provider, key, value):
            hint = "" if key in harmless else did_you_mean(key, harmless)
            message = (
                f"The option {quoted(f'{key}={value}')} of {quoted(provider)} is not known to be harmless, so it isn't "
                f"taken from a devices file, a bundle or a request.{hint} If you trust it, give it with "
                "--provider-option DEVICE.KEY=VALUE."
            )
            raise InputError("untrusted-option", message, "devices")
    return options | trusted


def _is_harmless(provider: str, key: str, value: str) -> bool:
    choices = _CHOICES.get((short_name(provider), key))
    is_plain = value in choices if choices else bool(_PLAIN_VALUE.fullmatch(value))
    return is_plain and key in harmless_options(provider)


def filled_options(provider: str, options: Mapping[str, str]) -> dict[str, str]:
    """The options as the provider reads them, with those that Partita fills in on any machine."""
    filled = with_spelled_booleans(provider, options)
    if short_name(provider) == "qnn":
        # By default it hands a piece's first and last quantization to the CPU, although the plan gave them to it.
        filled.setdefault("offload_graph_io_quantization", "0")
        # It refuses to be given both.
        if "backend_path" in filled:
            filled.pop("backend_type", None)
        else:
            filled.setdefault("backend_type", "htp")
    return filled


def portable_options(runtime: Runtime) -> dict[str, str]:
    """One instance's options for an app's own session. Only the harmless ones are kept, so none is a path."""
    harmless = {key: value for key, value in runtime.options.items() if _is_harmless(runtime.provider, key, value)}
    return filled_options(runtime.provider, harmless)
