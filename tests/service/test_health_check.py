"""The image's health check, as docker/Dockerfile states it."""

import json
import re
import socket
from pathlib import Path

from tests.support.command import partita
from tests.support.server import shared_server

DOCKERFILE = (Path(__file__).parents[2] / "docker/Dockerfile").read_text()
COMMAND = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.MULTILINE)[1])[1:]


def test_it_passes_only_while_a_server_answers(monkeypatch):
    monkeypatch.setenv("PARTITA_PORT", str(shared_server().port))
    assert partita(*COMMAND).status == 0
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome = partita(*COMMAND, "--port", deaf.getsockname()[1])
    # Docker reserves the status 2.
    assert (outcome.status, "No server answers" in outcome.err) == (1, True)
