"""HTTP/1.1 that declines an offer to upgrade, and answers the request all the same.

Java's HttpClient and `curl --http2` offer HTTP/2 in an ordinary request. httptools takes that request's body for the
new protocol's first bytes, and uvicorn drops them. So the request is parsed again, without the offer.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class PlainHttp(HttpToolsProtocol):
    def data_received(self, data: bytes) -> None:
        # This stops the keep-alive timer.
        super().data_received(b"")
        try:
            while data:
                data = self._left_to_parse(data)
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP/1.1.\n")

    def _left_to_parse(self, data: bytes) -> bytes:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self._offers_upgrade():
                head = self._head_without_offer()
                self.parser = httptools.HttpRequestParser(self)
                return head + data[upgrade.args[0] :]
        return b""

    def on_headers_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_message_complete()

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _head_without_offer(self) -> bytes:
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        fields = [b"%s: %s" % field for field in self.headers if field[0] != b"upgrade"]
        return b"\r\n".join([start, *fields, b"", b""])
