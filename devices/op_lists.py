"""Lists of operators: one a line, or a Markdown table as onnxruntime publishes them."""

import re

from partita.basics.errors import InputError, quoted
from partita.basics.field_types import operator_name
from partita.devices.footnotes import entries_for
from partita.devices.spec import OpRule

# Slips in onnxruntime's own lists, which users copy.
_ERRATA = {"ai.onnx:Argmax": "ArgMax", "ai.onnx.ReduceSum": "ReduceSum"}
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_RULER = re.compile(r"\|?\s*:?-+:?\s*\|[-:|\s]*")
_NAME = re.compile(r"[^\s,;|\"'*\[\]{}]{1,256}")


def parse_op_list(text: str, source: str) -> list[str | OpRule]:
    """The entries for `ops`. In a table, the first column names the operator, and the others hold notes."""
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    lines = [line.strip() for line in text.split("\n")]
    headers = {index - 1 for index, line in enumerate(lines) if _RULER.fullmatch(line)}
    is_table = bool(headers) or any(line.startswith("|") for line in lines)
    entries: list[str | OpRule] = []
    for index, line in enumerate(lines):
        if not is_table:
            name, note = line.partition("#")[0].strip(), ""
        elif "|" in line and index not in headers and index - 1 not in headers:
            name, _, note = line.removeprefix("|").partition("|")
            name = name.strip().strip("`")
        else:
            continue
        if not name:
            continue
        if not _NAME.fullmatch(name) or not name.isprintable():
            message = f"Line {index + 1} of {quoted(source)} should name one operator, not {quoted(name, 60)}."
            raise InputError("bad-devices", f"{message} Write one a line, with # before comments.", "devices")
        entries += entries_for(_ERRATA.get(name) or operator_name(name), note)
    if not entries:
        raise InputError("bad-devices", f"{quoted(source)} lists no operators. Write one a line.", "devices")
    return entries
