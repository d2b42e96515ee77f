"""Joins a Ray cluster or starts one, and reserves room on it."""

import logging
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from partita.basics.errors import InputError, RunError, quoted
from partita.execution.ray_engine.local_node import on_loopback_alone
from partita.runtime.sessions import cause_of, usable_cores

Needs = Mapping[str, Mapping[str, float]]
"""The amount of each of Ray's resources that each instance needs."""

_CONNECT_SECONDS = 5
# Nodes may be about to join. If the cluster is large enough and merely busy, the wait is longer.
_TOO_SMALL_SECONDS, _BUSY_SECONDS = 5, 120
# A local Ray claims this many times what a plan needs, so that several executors can share it. It only counts them.
_PLENTY = 64


class _Connection:
    """A process has one connection to Ray. This counts the executors on it, where one of them made it."""

    lock = threading.RLock()
    users = 0
    address: str | None = None


@contextmanager
def connected(address: str | None, needs: Needs) -> Iterator[None]:
    """Connects to Ray. A connection that the program made itself is used as it is, and left open."""
    with _Connection.lock:
        ours = _Connection.users > 0 or not ray.is_initialized()
        if not ray.is_initialized():
            with _sigterm_kept():
                _connect(address, needs)
            _Connection.address = address
        elif ours and address != _Connection.address:
            message = "Another executor of this process is on a different Ray cluster. Close it first."
            raise InputError("bad-option", message, "ray_address")
        _Connection.users += ours
    try:
        yield
    finally:
        with _Connection.lock:
            _Connection.users -= ours
            if ours and not _Connection.users:
                ray.shutdown()


@contextmanager
def reserved(needs: Needs) -> Iterator[Any]:
    """A placement group with a bundle for each instance, in order, spread over the nodes."""
    group = placement_group([dict(need) for need in needs.values()], strategy="SPREAD")
    try:
        start = time.monotonic()
        while not group.wait(1):
            lack = _lack(needs)
            if time.monotonic() - start > (_TOO_SMALL_SECONDS if lack else _BUSY_SECONDS):
                message = lack or f"The Ray cluster had no room for the plan in {_BUSY_SECONDS} s. See `ray status`."
                raise RunError("no-ray-resources", message)
        yield group
    finally:
        if ray.is_initialized():
            remove_placement_group(group)


def cores_of_a_node() -> int:
    if _Connection.users and _Connection.address is None:
        return usable_cores()
    return int(min((cores for each in _nodes() if (cores := each.get("CPU", 0)) >= 1), default=1))


def _nodes() -> list[dict[str, float]]:
    return [each["Resources"] for each in ray.nodes() if each["Alive"]]


def _total(needs: Needs) -> Counter[str]:
    total: Counter[str] = Counter()
    for need in needs.values():
        total.update(need)
    return total


def _lack(needs: Needs) -> str | None:
    """A message if the cluster is too small for the plan even when idle."""
    nodes = _nodes()
    fix = "Add a node that has it, or change resources or runtime.threads in the devices file."
    for instance, need in needs.items():
        if not any(all(each.get(name, 0) >= amount for name, amount in need.items()) for each in nodes):
            wanted = " and ".join(f"{amount:g} of {quoted(name)}" for name, amount in need.items())
            return f"No node of the Ray cluster has what {quoted(instance)} needs: {wanted}. {fix}"
    for name, amount in _total(needs).items():
        if (present := sum(each.get(name, 0) for each in nodes)) < amount:
            return f"The plan needs {amount:g} of {quoted(name)}, and the Ray cluster has {present:g}. {fix}"
    return None


@contextmanager
def _sigterm_kept() -> Iterator[None]:
    """On the main thread, `ray.init` replaces the program's handler for good. Ray's processes end with the program."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _connect(address: str | None, needs: Needs) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is not None:
        _check_reachable(address)
    try:
        if address is not None:
            ray.init(address, **quiet)
            return
        # One machine stands in for the whole cluster, so it claims whatever the devices ask for.
        claimed = {name: _PLENTY * amount for name, amount in _total(needs).items() if name not in ("GPU", "memory")}
        cores = int(claimed.pop("CPU"))
        with on_loopback_alone():
            ray.init("local", num_cpus=cores, resources=claimed, include_dashboard=False, **quiet)
    except Exception as error:
        ray.shutdown()
        what = "start Ray" if address is None else f"join the Ray cluster at {quoted(address)}"
        raise InputError("no-ray-cluster", f"Can't {what}: {cause_of(error)}", "ray_address") from None


def _check_reachable(address: str) -> None:
    """Fails at once if nothing listens at the address, where Ray itself would try for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it is not HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        message = (
            f"Can't reach a Ray cluster at {quoted(address)}: {cause_of(error)} "
            "Check the address, or leave it out to start Ray on this machine."
        )
        raise InputError("no-ray-cluster", message, "ray_address") from None
