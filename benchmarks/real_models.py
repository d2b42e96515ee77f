"""The public models that benchmarks and tests download, with inputs for them and devices that cut them often."""

from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from partita.devices.presets import preset_operators

MODELS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def download(name: str) -> Path:
    try:
        return Path(hf_hub_download(*MODELS[name], local_files_only=True))
    except LocalEntryNotFoundError:
        return Path(hf_hub_download(*MODELS[name]))


def inputs_for(name: str, tokens: int = 16) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    ids = random.integers(1, 100, (1, tokens), dtype=np.int64)
    if name == "kokoro":
        style = random.normal(0, 0.1, (1, 256)).astype(np.float32)
        return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}
    if name == "piper":
        # Noise scales of 0 make it deterministic.
        scales = np.array([0, 1, 0], np.float32)
        return {"input": ids, "input_lengths": np.array([tokens], np.int64), "scales": scales}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def nnapi_operator_names() -> list[str]:
    """NNAPI's operators without its conditions, under which it takes little of these models."""
    return sorted(preset_operators("nnapi"))


def devices_by_name() -> list[dict[str, Any]]:
    """An `npu` that takes every form of NNAPI's operators, and a `cpu`."""
    return [{"name": "npu", "ops": nnapi_operator_names()}, {"name": "cpu", "ops": "*"}]
