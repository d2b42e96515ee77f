"""One CUDA arena for several sessions. By default each has its own, which keeps that session's peak for good."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from partita.basics.errors import InputError, quoted
from partita.runtime.provider_options import checked_options
from partita.runtime.providers import find_provider
from partita.runtime.runtime_settings import Runtime, short_name
from partita.runtime.sessions import ort

_NO_LIMIT = 0
_STRATEGIES = {"kNextPowerOfTwo": 0, "kSameAsRequested": 1}
_REGISTERED = threading.Lock()


@contextmanager
def one_arena(runtime: Runtime, max_bytes: int | None) -> Iterator[Callable[[Any], None] | None]:
    """Gives what makes a `SessionOptions` use the arena, for sessions opened in the block. None for other providers.

    onnxruntime has one place for each GPU's shared arena. A new one replaces the last, and a session keeps the one
    that it started with. So an arena serves just one block, and is freed with that block's sessions.
    """
    options = checked_options(runtime)
    # onnxruntime registers such an arena only for the CUDA provider that is built in.
    if short_name(runtime.provider) != "cuda" or find_provider(runtime.provider).package:
        yield None
        return
    with _REGISTERED:
        _register(options, max_bytes)
        try:
            yield _use_registered
        finally:
            # Python can't unregister an arena. An empty one in its place holds no memory.
            _register(options, None)


def _register(options: dict[str, str], max_bytes: int | None) -> None:
    # Under a limit, an arena that doubles would run out while it is half empty.
    strategy = options.get("arena_extend_strategy", "kSameAsRequested" if max_bytes else "kNextPowerOfTwo")
    try:
        device_id = int(options.get("device_id", 0))
        limit = int(options.get("gpu_mem_limit", max_bytes or _NO_LIMIT))
        arena = ort.OrtArenaCfg({"max_mem": limit, "arena_extend_strategy": _STRATEGIES[strategy]})
        place = ort.OrtMemoryInfo("Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, device_id, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator_v2("CUDAExecutionProvider", place, options, arena)
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        message = (
            f"Can't make CUDA's arena: {quoted(str(error), 600)}. Check that CUDA is installed, and the options "
            "device_id, gpu_mem_limit and arena_extend_strategy."
        )
        raise InputError("missing-provider", message, "devices") from None


def _use_registered(options: Any) -> None:
    options.add_session_config_entry("session.use_env_allocators", "1")
