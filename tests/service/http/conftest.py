import pytest

from tests.support.server import shared_server


@pytest.fixture
def server():
    return shared_server()


@pytest.fixture
def http(server):
    return server.http
