"""The command `partita serve`, whose flags come from the server's settings."""

import argparse
import os
import sys
from urllib.request import ProxyHandler, build_opener

from partita.basics.errors import InputError, PartitaError
from partita.basics.quantities import size
from partita.basics.validation import validated
from partita.runtime.provider_options import TrustedOptions
from partita.service.settings import Settings


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    parser.add_argument("--check-health", action="store_true", help="only check the server on --port of this machine")
    for name, field in Settings.model_fields.items():
        flag = f"--{name.replace('_', '-')}"
        meaning = f"{(field.description or '')[:1].lower()}{(field.description or '')[1:-1]}"
        if field.annotation is bool:
            parser.add_argument(flag, action="store_true", default=None, help=meaning)
        elif name == "provider_option":
            parser.add_argument(flag, action="append", metavar="DEVICE.KEY=VALUE", help=meaning)
        elif name != "token":
            shown = size(field.default) if _is_size(field.default) else field.default
            default = "" if shown is None else f" (default: {shown})"
            parser.add_argument(flag, metavar=_metavar(name, field.default), help=f"{meaning}{default}")


def _metavar(name: str, default: object) -> str:
    if _is_size(default) or name.endswith("memory"):
        return "SIZE"
    last_word = name.rpartition("_")[2]
    return {"timeout": "SECONDS", "port": "PORT"}.get(last_word, "N" if isinstance(default, int) else last_word.upper())


def _is_size(default: object) -> bool:
    return isinstance(default, int) and default > 0 and default % 2**20 == 0


def _run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name, None) or _variable(name) for name in Settings.model_fields}
    values = {name: value for name, value in given.items() if value}
    settings = validated(Settings, values, None, "The settings (flags and PARTITA_* variables)")
    TrustedOptions.parse(settings.provider_option)
    if arguments.check_health:
        return _check_health(settings.port)
    if sys.platform == "win32":
        raise InputError(
            "unsupported-system",
            "partita serve needs Linux or macOS. On Windows, run it in WSL or in a container (docker/Dockerfile). "
            "Every other command works here, and `partita partition --server URL` can use a server elsewhere.",
        )
    from partita.service import server

    server.serve(settings)
    return 0


def _check_health(port: int) -> int:
    """Asks the local server for its health, so that a container's image needs no curl."""
    try:
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/healthz", timeout=4):
            return 0
    except OSError as error:
        raise PartitaError("unhealthy", f"No server answers on port {port}: {error}.") from None


def _variable(name: str) -> str:
    value = os.environ.get(f"PARTITA_{name.upper()}", "").strip()
    # Kubernetes sets PARTITA_PORT=tcp://... in every pod once a service is called partita.
    return "" if name == "port" and value.startswith("tcp://") else value
