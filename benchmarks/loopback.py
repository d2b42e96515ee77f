"""Runs a Python module in a network namespace that has only loopback, where Ray can reach nothing else.

python -m benchmarks.loopback MODULE [ARGUMENT...] is the inner half: it brings loopback up, and runs the module.
"""

import fcntl
import runpy
import socket
import struct
import subprocess
import sys
from pathlib import Path

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_isolated() -> bool:
    """Whether no other interface has a route. Some kernels put idle tunnel interfaces in every namespace."""
    names = {line.split()[0] for line in Path("/proc/net/route").read_text().splitlines()[1:]}
    if (routes := Path("/proc/net/ipv6_route")).exists():
        names |= {line.split()[-1] for line in routes.read_text().splitlines()}
    return names <= {"lo"}


def isolated_python() -> list[str] | None:
    """The command to put before a module's name, or None where the system allows no such namespace."""
    for flags in ("-n", "-rn"):
        command = ["unshare", flags, sys.executable, "-m", "benchmarks.loopback"]
        try:
            if subprocess.run(command, capture_output=True, check=False).returncode == 0:
                return command
        except FileNotFoundError:
            break
    return None


if __name__ == "__main__":
    if not is_isolated():
        sys.exit("This is not a network namespace of its own.")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    del sys.argv[0]
    if sys.argv:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
