"""EPContext nodes. Each holds a vendor's binary, or the path of one, which the provider loads."""

import mmap
from collections.abc import Sequence
from pathlib import Path

from partita.basics.errors import InputError, quoted

CONTEXT_OP = "EPContext"


def context_files(piece: Path) -> list[str] | None:
    """The files that the piece's EPContext nodes name. None if it has no such node."""
    with piece.open("rb") as file:
        if not piece.stat().st_size:
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(CONTEXT_OP.encode()) < 0:
                return None
    # Only a piece that may have such a node pays for importing onnx.
    from partita.modelgraph.onnx_model.editable_model import EditableModel

    nodes = [node for node in EditableModel(piece).nodes() if node.op_type == CONTEXT_OP]
    names = []
    for node in nodes:
        # A function's caller could give an attribute any value.
        if any(each.ref_attr_name for each in node.attribute):
            raise InputError("untrusted-context", "An EPContext node takes its attributes from a function.", "bundle")
        keys = {"onnx_model_filename"}
        if any(each.name == "embed_mode" and each.i != 1 for each in node.attribute):
            keys.add("ep_cache_context")
        names += [each.s.decode(errors="replace") for each in node.attribute if each.name in keys and each.s]
    return list(dict.fromkeys(names)) if nodes else None


def check_contained(piece: Path, data_files: Sequence[str]) -> None:
    """Refuses a piece whose EPContext nodes name a file that is not one of `data_files`, or links out of the bundle."""
    folders = piece.parent.resolve(), piece.resolve().parent
    for name in context_files(piece) or ():
        if name not in data_files or piece.with_name(name).resolve().parent not in folders:
            message = (
                f"An EPContext node names the file {quoted(name)}, which is not part of the bundle. "
                "Partition the model as it was before it was compiled, and then run `partita compile`."
            )
            raise InputError("untrusted-context", message, "bundle")
