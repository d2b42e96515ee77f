"""The errors for a decoder whose cache can't be fixed."""

from partita.basics.errors import InputError, printable, quoted
from partita.modelgraph.onnx_model import ir


def cache_error(reason: str) -> InputError:
    return InputError("cache-not-fixed", f"--cache can't fix this model's cache: {reason}", "cache")


def in_the_way(node: ir.Node, what_it_does: str) -> InputError:
    return cache_error(f"node {quoted(node.name)} ({printable(node.op)}) {what_it_does}")
