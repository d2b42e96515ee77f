"""The entries of a session's configuration without which its results could be wrong. It imports no onnxruntime."""

from collections.abc import Sequence

from partita.runtime.runtime_settings import Runtime


def session_config(runtime: Runtime, disabled_optimizers: Sequence[str]) -> dict[str, str]:
    config = {}
    if runtime.fuser == "default":
        # Where it fuses a MatMul with its quantized weight, onnxruntime would also round the other operand to int8.
        config["session.qdq_matmulnbits_accuracy_level"] = "0"
    if disabled_optimizers:
        config["optimization.disable_specified_optimizers"] = ";".join(disabled_optimizers)
    return config
