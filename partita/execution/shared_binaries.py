"""Compiles the variants of a piece into one binary, which holds their weights once. Only QNN is asked to."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from networkx.utils import UnionFind

from partita.planning.plan import Plan
from partita.runtime.runtime_settings import Runtime, short_name
from partita.runtime.sessions import open_session, share_binary, write_compiled

_TINY_MODEL = '<ir_version: 8, opset_import: ["" : 17]> last (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }'
# The provider keeps one unfinished binary for the whole process.
_UNFINISHED = threading.Lock()


def sharing_groups(plan: Plan, runtimes: Mapping[str, Runtime]) -> list[list[int]]:
    """The numbers of `plan.all_subgraphs`, in groups that share a binary: the pieces that have a node in common.

    A piece loads its whole binary, so one binary for all of a device's pieces would take far more memory. A piece
    without a data file has no weights in common with another.
    """
    joined: UnionFind[int] = UnionFind(range(len(plan.all_subgraphs)))
    first_with: dict[tuple[str, str], int] = {}
    for number, subgraph in enumerate(plan.all_subgraphs):
        if len(plan.variants) > 1 and subgraph.data_files and _can_share(runtimes[subgraph.device]):
            for node in set(subgraph.nodes).difference(subgraph.weight_nodes):
                joined.union(number, first_with.setdefault((subgraph.device, node), number))
    return sorted(sorted(group) for group in joined.to_sets())


def _can_share(runtime: Runtime) -> bool:
    has_several_chips = any("," in str(runtime.options.get(key, "")) for key in ("soc_model", "htp_arch"))
    is_npu = runtime.options.get("backend_type", "htp") == "htp"
    return short_name(runtime.provider) == "qnn" and is_npu and not has_several_chips


@contextmanager
def unfinished_binary(last: Path, runtime: Runtime) -> Iterator[None]:
    """Makes sure that the binary is written, which the provider does as it compiles the piece `last`.

    If it fails on a piece, or takes no node of the last, a tiny model ends the group. The next group in this process
    would otherwise be added to this one.
    """
    tiny = last.with_name("tiny.onnx")

    def adjust(options: Any) -> None:
        write_compiled(tiny, options)
        share_binary(True, options)

    with _UNFINISHED:
        try:
            yield
        finally:
            if not last.exists():
                open_session(onnx.parser.parse_model(_TINY_MODEL).SerializeToString(), runtime, adjust=adjust)
                tiny.unlink(missing_ok=True)
