"""A multipart form, parsed as it arrives. The model's files are hashed on their way to their place on disk."""

import hashlib
from pathlib import Path

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from partita.api.client.upload_names import MODEL_FILE, data_file_name
from partita.basics.errors import InputError, printable, quoted
from partita.service.http.bodies import Spool, append
from partita.service.jobs.upload import MAX_PARTS, MODEL_FOLDER, Part, Upload

MAX_FIELD_BYTES = 256 << 20
_LONGEST_NAME = 200


class _ModelFile:
    """The file of a model or of its external data, which is hashed as it is written."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._path = path
        self.sha256 = hashlib.sha256()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
        except (FileExistsError, NotADirectoryError):
            field, what = ("model", "model") if name == MODEL_FILE else ("data", f"data file {quoted(name)}")
            raise InputError("repeated-field", f"The {what} comes twice. Send it once.", field) from None

    def write(self, data: bytes) -> None:
        self.sha256.update(data)
        append(self._path, data)


class MultipartReader:
    """Turns a multipart body into an `Upload` in `folder`. Feed it the body with `write`, and then call `upload`."""

    def __init__(self, boundary: bytes, folder: Path) -> None:
        self._folder = folder
        self._parts: list[Part] = []
        self._model_files: dict[str, str] = {}
        self._model_name = ""
        self._field_bytes = 0
        self._name = ""
        self._file_name = ""
        self._sink: Spool | _ModelFile | None = None
        self._ended = False
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._on_data,
                    "on_part_end": self._end_part,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _malformed(str(error)) from None
        self._header_name, self._header_value, self._disposition = bytearray(), bytearray(), b""

    def write(self, data: bytes) -> None:
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _malformed(str(error)) from None

    def upload(self) -> Upload:
        if not self._ended:
            raise _malformed("it ends before its last boundary")
        if self._model_files and MODEL_FILE not in self._model_files:
            raise InputError("missing-field", "Data files came without a model file. Send them together.", "model")
        parts = tuple(self._parts)
        return Upload(encoding="multipart", parts=parts, model_files=self._model_files, model_name=self._model_name)

    def close(self) -> None:
        # The parser's callbacks refer to this reader, and that cycle would keep the form's fields in memory.
        del self._parser

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name, self._header_value = bytearray(), bytearray()

    def _begin_part(self) -> None:
        number = len(self._parts) + len(self._model_files)
        if number >= MAX_PARTS:
            raise InputError("too-large", f"The form has over {MAX_PARTS:,} parts.")
        options = parse_options_header(self._disposition)[1]
        self._disposition = b""
        name, file_name = (options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        self._name, self._file_name = name[:_LONGEST_NAME], file_name[:_LONGEST_NAME]
        if file_name and name in ("model", "data"):
            stored_as = MODEL_FILE if name == "model" else data_file_name(file_name)
            self._sink = _ModelFile(stored_as, self._folder / MODEL_FOLDER / stored_as)
            if name == "model":
                self._model_name = printable(file_name.rpartition("/")[2][:_LONGEST_NAME])
        else:
            self._sink = Spool(self._folder / f"part-{number}", self._field_bytes)

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if isinstance(self._sink, Spool):
            self._field_bytes += end - start
            if self._field_bytes > MAX_FIELD_BYTES:
                message = f"The fields other than the model's files are over {MAX_FIELD_BYTES:,} bytes in all."
                raise InputError("too-large", message, self._name)
        if self._sink:
            self._sink.write(data[start:end])

    def _end_part(self) -> None:
        sink, self._sink = self._sink, None
        if isinstance(sink, _ModelFile):
            self._model_files[sink.name] = sink.sha256.hexdigest()
        elif sink:
            if self._name == "data" and sink.size:
                raise InputError("bad-data-name", "A data part needs its file's name: -F data=@weights.bin.", "data")
            self._parts.append(sink.part(self._name, self._file_name))

    def _on_end(self) -> None:
        self._ended = True


def _malformed(cause: str) -> InputError:
    return InputError("bad-multipart", f"The multipart body is malformed: {printable(cause[:200])}.")
