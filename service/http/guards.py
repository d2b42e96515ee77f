"""Decides who may call the server."""

import hmac
import re
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from partita.basics.errors import InputError, quoted
from partita.service.http.context import service_of

_BEARER = HTTPBearer(auto_error=False, description="Needed when the server has PARTITA_TOKEN set.")
# The host names that no outsider's DNS record can point to this machine: localhost, and literal addresses.
_LOCAL_HOST = re.compile(r"(([\w.-]+\.)?localhost\.?|[\d.]+|\[[\da-f:.]+\])?(:\d*)?")


async def admit(request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]) -> None:
    """Refuses a request without the right token, if the server has one.

    A server without a token admits programs on this machine, but not other sites' pages in a browser there. The check
    of `Host` stops DNS rebinding, and the check of `Origin` stops cross-site requests.
    """
    settings = service_of(request).settings
    if settings.token:
        given = bearer.credentials.strip().encode("latin-1") if bearer else b""
        if not hmac.compare_digest(given, settings.token.get_secret_value().encode()):
            cause = "The token is wrong." if given else "This server needs a token."
            raise InputError("unauthorized", f'{cause} Send its PARTITA_TOKEN as "Authorization: Bearer TOKEN".')
        return
    host = request.headers.get("host", "").lower()
    if not (settings.allow_anonymous or _LOCAL_HOST.fullmatch(host) or host.partition(":")[0] == settings.host.lower()):
        raise InputError(
            "foreign-host",
            f"Without a token this server answers to localhost, not to {quoted(host)}. "
            "Start it with PARTITA_TOKEN set, or with --allow-anonymous.",
        )
    origin = request.headers.get("origin", "").lower()
    same_origin = origin.partition("://")[2] == host or request.headers.get("sec-fetch-site") == "same-origin"
    if origin and not same_origin:
        raise InputError("foreign-origin", f"A page at {quoted(origin)} may not call a server that has no token.")
