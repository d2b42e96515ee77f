"""Partitions through a server, with the same effect as doing it here."""

import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from partita.api.client.connection import Connection, error_from
from partita.api.client.upload_names import MODEL_FILE, data_file_name, upload_digest
from partita.api.options import Options
from partita.api.request import PartitionRequest
from partita.basics.errors import InputError, PartitaError, printable, quoted
from partita.basics.options.parsing import options_json
from partita.basics.progress import Progress
from partita.basics.quantities import size
from partita.bundles.bundle import sha256_of
from partita.bundles.plan_file import PLAN_FILE, files_of, parse_plan
from partita.modelgraph.model_reader import is_json_graph
from partita.planning.plan import Plan

# These come from an eviction or a killed worker, so doing the whole job again usually succeeds.
_RETRYABLE_CODES = ("model-not-found", "plan-not-found", "job-not-found", "worker-killed")
_RETRIES = 2
_CHUNK_BYTES = 1 << 20


def partition_on_server(url: str, request: PartitionRequest, folder: Path, progress: Progress) -> Plan:
    """Fills the empty `folder` with the bundle. The model is uploaded only if the server lacks it."""
    with closing(Connection(url, progress)) as server:
        progress("reading", None)
        assert isinstance(request.model, Path)
        files = {MODEL_FILE: request.model, **_data_files(request.model)}
        digest = f"sha256:{upload_digest({name: sha256_of(path) for name, path in files.items()})}"

        def attempt() -> Plan:
            server.with_retries(lambda: _ensure_model(server, digest, files, progress))
            return _download(server, _run_job(server, _body(request, digest), progress), folder, progress)

        for _ in range(_RETRIES):
            try:
                return attempt()
            except PartitaError as error:
                if error.code not in _RETRYABLE_CODES:
                    raise
            for partial_download in folder.iterdir():
                partial_download.unlink()
        return attempt()


def _data_files(model: Path) -> dict[str, Path]:
    if is_json_graph(model):
        return {}
    from partita.modelgraph.onnx_model.onnx_reader import external_data_files

    return {data_file_name(location): path for location, path in external_data_files(model).items()}


def _ensure_model(server: Connection, digest: str, files: Mapping[str, Path], progress: Progress) -> None:
    try:
        server.parsed(server.http.get(f"v1/models/{digest}"))
    except InputError as error:
        if error.code != "model-not-found":
            raise
        if _upload(server, files, progress) != digest:
            raise InputError("model-changed", "The model changed during its upload. Run it again.", "model") from None


def _upload(server: Connection, files: Mapping[str, Path], progress: Progress) -> str:
    """Uploads the model's files, and returns their digest.

    It writes the form itself, since httpx would hold thousands of data files open at once, and report no progress.
    """
    boundary = secrets.token_hex(16)

    def heading(name: str, path: Path) -> bytes:
        field, file_name = ("model", printable(path.name)) if name == MODEL_FILE else ("data", name)
        escaped = file_name.replace("\\", "\\\\").replace('"', '\\"')
        return f'--{boundary}\r\nContent-Disposition: form-data; name="{field}"; filename="{escaped}"\r\n\r\n'.encode()

    parts = [(heading(name, path), path, path.stat().st_size) for name, path in files.items()]
    ending = f"--{boundary}--\r\n".encode()
    total = sum(len(head) + length + 2 for head, _, length in parts) + len(ending)

    def chunks() -> Iterator[bytes]:
        sent = 0
        for head, path, length in parts:
            yield head
            with path.open("rb") as file:
                for start in range(0, length, _CHUNK_BYTES):
                    # A file that changes meanwhile keeps its declared length, and its digest gives it away.
                    wanted = min(_CHUNK_BYTES, length - start)
                    yield file.read(wanted).ljust(wanted)
                    progress("uploading", (sent + start) / total)
            sent += length
            yield b"\r\n"
        yield ending

    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}", "Content-Length": str(total)}
    return str(server.parsed(server.http.post("v1/models", content=chunks(), headers=headers))["digest"])


def _body(request: PartitionRequest, digest: str) -> dict[str, Any]:
    """The request as JSON. Defaults are left out, so that an older server takes it too."""
    devices = request.devices.model_dump(mode="json", exclude_defaults=True)
    return {"model": digest, **devices, **options_json(Options, request.options)}


def _run_job(server: Connection, body: dict[str, Any], progress: Progress) -> str:
    """Submits a job, polls it, and returns its plan's id. A job outlasts a lost connection and a server's restart."""
    job = server.json("POST", "v1/partitions", json=body, headers={"Prefer": "respond-async"})
    path, began = f"v1/jobs/{job['id']}", time.monotonic()
    try:
        while not job["ended"]:
            progress(printable(job["stage"] or job["state"]), job["done"])
            # A tenth of the time so far: a short job ends promptly, and a long one is polled once a second.
            time.sleep(min(0.01 + (time.monotonic() - began) / 10, 1))
            job = server.json("GET", path)
    except (KeyboardInterrupt, SystemExit):
        with suppress(httpx.HTTPError):
            server.http.delete(path, timeout=2)
        raise
    if job["problem"]:
        raise error_from(job["problem"])
    if job["state"] == "cancelled":
        raise InputError("job-cancelled", "The job was cancelled on the server. Run it again.")
    return str(job["plan_id"])


def _download(server: Connection, plan_id: str, folder: Path, progress: Progress) -> Plan:
    """Downloads and checks the bundle file by file, which needs no room for a zip at either end."""

    def fetch(name: str, report: Callable[[float], None]) -> None:
        path = f"v1/partitions/{quote(plan_id, safe='')}/files/{quote(name, safe='')}"
        server.with_retries(partial(_resume_download, server, path, folder / name, report))

    fetch(PLAN_FILE, lambda _: None)
    plan = parse_plan((folder / PLAN_FILE).read_bytes(), "server's plan")
    names = [name for name in files_of(plan) if name != PLAN_FILE]

    def report_file(number: int, share: float) -> None:
        progress("downloading", (number + share) / len(names))

    for number, name in enumerate(names):
        fetch(name, partial(report_file, number))
        if sha256_of(folder / name) != plan.sha256.get(name):
            message = f"The server's {quoted(name)} doesn't match its checksum. Delete the plan {plan.id} there."
            raise InputError("damaged-bundle", message)
    return plan


def _resume_download(server: Connection, path: str, target: Path, report: Callable[[float], None]) -> None:
    """Downloads a file, from where an earlier attempt broke off if there was one."""
    # The last byte is fetched again, since a server refuses an empty range.
    start = max(target.stat().st_size - 1, 0) if target.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with server.http.stream("GET", path, headers=headers) as reply:
        server.check(reply)
        coming, free = int(reply.headers.get("content-length", 0)), shutil.disk_usage(target.parent).free
        if coming > free:
            message = f"{quoted(target.name)} needs {size(coming)} of disk, and {size(free)} is free. Free some space."
            raise InputError("disk-full", message, "out")
        with target.open("ab") as file:
            file.truncate(start if reply.status_code == httpx.codes.PARTIAL_CONTENT else 0)
            for chunk in reply.iter_bytes():
                file.write(chunk)
                report(reply.num_bytes_downloaded / coming if coming else 0)
