"""Receives a request's body into the store's scratch space, and has a worker check it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from fastapi import Request
from python_multipart.multipart import parse_options_header

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.service.http.bodies import Spool, read_body
from partita.service.http.context import hold, service_of
from partita.service.http.multipart import MAX_FIELD_BYTES, MultipartReader
from partita.service.jobs.backend import LeasedRequest
from partita.service.jobs.request_fields import FIELD_NAMES
from partita.service.jobs.upload import Upload
from partita.service.store.leases import Lease

_URLENCODED = "application/x-www-form-urlencoded"
# An ONNX file starts with the protobuf tag of its IR version.
_ONNX_FIRST_BYTE = b"\x08"


@asynccontextmanager
async def received_request(request: Request, is_sweep: bool = False) -> AsyncIterator[LeasedRequest]:
    """Receives and checks the partition request in the body. Its files stay on disk until the block ends."""
    for name in request.query_params:
        # A misspelt option is refused too. Ignoring it could turn a gate off unnoticed.
        if name in FIELD_NAMES or did_you_mean(name, FIELD_NAMES):
            message = f"{quoted(name)} is in the URL, and options go in the body: -F NAME=VALUE."
            raise InputError("bad-parameter", message, name[:200])
    upload, folder = await received_upload(request)
    with folder:
        async with service_of(request).backend.check(upload, folder) as leased:
            if is_sweep and not leased.checked.vary:
                raise InputError("missing-field", "A sweep needs something to vary: -F vary=npu.count=1,2,4.", "vary")
            if leased.checked.vary and not is_sweep:
                raise InputError("unknown-field", "Only a sweep has `vary`. POST it to /v1/sweeps.", "vary")
            yield leased


async def received_upload(request: Request) -> tuple[Upload, Lease]:
    """Reads the body, whether a form or JSON. It returns the upload and a lease on the folder that has its files."""
    raw_type, options = parse_options_header(request.headers.get("content-type"))
    media_type = raw_type.decode("latin-1").lower()
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise InputError("unsupported-media-type", "This route takes no Content-Encoding. Send the body as it is.")
    if media_type not in ("multipart/form-data", "application/json", _URLENCODED, ""):
        message = f"The body is {quoted(media_type)}. Send multipart/form-data (curl -F) or application/json."
        raise InputError("unsupported-media-type", message)
    service = service_of(request)
    folder = hold(request, service.backend.store.scratch())
    if media_type != "multipart/form-data":
        return await _whole_body(request, folder.folder, media_type == _URLENCODED), folder
    if not options.get(b"boundary"):
        raise InputError("bad-multipart", "The Content-Type names no boundary. Let your client set that header.")
    with closing(MultipartReader(options[b"boundary"], folder.folder)) as reader:
        await read_body(request, service.settings.max_upload, "--max-upload", reader.write)
        return reader.upload(), folder


async def _whole_body(request: Request, folder: Path, urlencoded: bool) -> Upload:
    """Reads a body that is JSON or a URL-encoded form, and tells which by its first byte."""
    limit = min((service_of(request).settings.max_upload, "--max-upload"), (MAX_FIELD_BYTES, "that of a JSON body"))
    spool, first_byte = Spool(folder / "body"), b""

    def consume(data: bytes) -> None:
        nonlocal first_byte
        first_byte = first_byte or data.lstrip(b"\xef\xbb\xbf \t\r\n")[:1]
        spool.write(data)

    await read_body(request, *limit, consume)
    if first_byte == _ONNX_FIRST_BYTE:
        message = "The body looks like a bare ONNX file. Send it in a form: -F model=@m.onnx."
        raise InputError("unsupported-media-type", message)
    # The Content-Type alone won't do: `curl -d @request.json` labels its JSON as a form.
    is_form = not spool.size or (urlencoded and (first_byte.isalnum() or first_byte == b"&"))
    return Upload(encoding="urlencoded" if is_form else "json", parts=(spool.part("body"),))
