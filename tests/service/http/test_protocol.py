import json
import socket

import pytest

from tests.support.http_requests import graph_request, layers, post_model

# As Java's HttpClient and `curl --http2` send it.
OFFER = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


def exchange(server, data):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


@pytest.mark.parametrize("width", [8, 400])
def test_an_offer_of_http_2_does_not_cost_the_body(http, width):
    offering, plain = (post_model(http, layers("offer", width), headers) for headers in (OFFER, {}))
    assert (offering.status_code, offering.content) == (201, plain.content)


def test_offers_in_a_row_each_get_one_reply(server):
    body = json.dumps(graph_request("in a row")).encode()
    start = b"POST /v1/partitions HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\nConnection: Upgrade"
    chunked = b"%s\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (start, len(body), body)
    last = b"%s, close\r\nContent-Length: %d\r\n\r\n%s" % (start, len(body), body)
    statuses = [line for line in exchange(server, chunked + last).splitlines() if line.startswith(b"HTTP/")]
    assert statuses == [b"HTTP/1.1 201 Created", b"HTTP/1.1 200 OK"]


def test_what_is_not_http_is_refused(server):
    assert exchange(server, b"\x16\x03\x01 a TLS greeting").startswith(b"HTTP/1.1 400")
