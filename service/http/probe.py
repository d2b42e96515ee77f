"""A health check for an image that has no curl: exits with 0 if the server on PARTITA_PORT answers."""

import os
import sys
from http import HTTPStatus
from http.client import HTTPConnection

if __name__ == "__main__":
    port = os.environ.get("PARTITA_PORT", "").strip()
    connection = HTTPConnection("127.0.0.1", int(port) if port.isdigit() else 8000, timeout=4)
    try:
        connection.request("GET", "/healthz")
        sys.exit(connection.getresponse().status != HTTPStatus.OK)
    except OSError as error:
        sys.exit(f"unhealthy: {error}")
