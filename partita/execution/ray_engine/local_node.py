"""Keeps a Ray that starts on this machine from contacting any other.

Ray has no public setting for that, so this is the one place that uses its private names. If a release drops one, the
start fails, and nothing is contacted.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ray._private import ray_constants
from ray._private.node import Node

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or Ray would start a worker for each CPU that the node claims.
    "RAY_enable_worker_prestart": "0",
}


@contextmanager
def on_loopback_alone() -> Iterator[None]:
    """While this holds, a Ray node that starts listens on loopback and contacts nothing else.

    Ray otherwise finds its address by routing to 8.8.8.8. And `include_dashboard=False` still starts the dashboard's
    process, which asks three clouds' metadata services where it runs, even with usage statistics off.
    """
    usual = ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server
    replaced = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
    ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server = False, lambda *_, **__: None
    os.environ.update(_SETTINGS)
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server = usual
        for name in _SETTINGS:
            del os.environ[name]
        os.environ.update(replaced)
