"""Keeps a provider's cache of compiled models from giving one piece what it compiled for another.

TensorRT, Core ML and MIGraphX look a model up by its file's and its tensors' names, and never by its weights. The
pieces of two checkpoints of one network have all those in common.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from partita.basics.errors import InputError
from partita.bundles.bundle import sha256_of
from partita.runtime.provider_options import checked_options, with_trusted
from partita.runtime.provider_spellings import is_on
from partita.runtime.runtime_settings import Runtime, short_name

_FOLDER_OPTIONS = {"coreml": "ModelCacheDirectory", "migraphx": "migraphx_model_cache_dir"}
_MIGRAPHX_VARIABLE = "ORT_MIGRAPHX_MODEL_CACHE_PATH"
# Windows limits a path's length, and the providers add long names of their own.
_KEY_DIGITS = 32


def with_own_cache(runtime: Runtime, piece: Path, data_files: Sequence[str]) -> Runtime:
    """The runtime for loading one piece. If it turns a cache on, the piece's place in it is named by its content."""
    provider, options = short_name(runtime.provider), checked_options(runtime)
    if provider == "migraphx" and os.environ.get(_MIGRAPHX_VARIABLE):
        # In some versions the variable overrides the option.
        message = (
            f"Under {_MIGRAPHX_VARIABLE}, MIGraphX would take pieces with different weights for the same. Unset it, "
            "and give the folder with --provider-option DEVICE.migraphx_model_cache_dir=FOLDER."
        )
        raise InputError("bad-option", message, "provider_option")
    if provider == "tensorrt" and is_on(options, "trt_engine_cache_enable"):
        # Its folder also holds what the pieces may share, such as the timing cache and a calibration table.
        prefix = options.get("trt_engine_cache_prefix", "") + _content_key(piece, data_files)
        return with_trusted(runtime, {"trt_engine_cache_prefix": prefix})
    if (key := _FOLDER_OPTIONS.get(provider)) and options.get(key):
        folder = Path(options[key], _content_key(piece, data_files))
        folder.mkdir(parents=True, exist_ok=True)
        return with_trusted(runtime, {key: str(folder)})
    return runtime


def _content_key(piece: Path, data_files: Sequence[str]) -> str:
    digests = [sha256_of(piece.parent / name) for name in (piece.name, *data_files)]
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:_KEY_DIGITS]
