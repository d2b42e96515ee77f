"""What `--state auto` finds. Exporters' names propose pairs of an output and an input, and the graph decides."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from partita.modelgraph.graph import Graph
from partita.planning.inputs.plan_options import StatePair

_RENEWING_NAMES = (StatePair("new_*", "*"), StatePair("*_new", "*"))
# An output's name, and its input's: Optimum and onnxruntime's exporters first, then those of recurrent models.
_USUAL_NAMES = (
    StatePair("present*", "past_key_values*"),
    StatePair("present*", "past*"),
    StatePair("new_*", "*"),
    StatePair("next_*", "*"),
    StatePair("out_*", "in_*"),
    StatePair("out_*", "*"),
    StatePair("*_out", "*_in"),
    StatePair("*_out", "*"),
    StatePair("*_new", "*"),
    StatePair("*_next", "*"),
    StatePair("*N", "*"),
    StatePair("*n", "*0"),
    StatePair("*n", "*"),
)
# Names like image_out=image say nothing of state. Without one of these words, the graph must show that it is state.
_STATE_WORDS = re.compile(r"past|cache|state|hidden|cell|mem|(^|_)([hck]0?|v|kv)(_|\d|$)", re.IGNORECASE)
CROSS_ATTENTION = re.compile(r"past.*(encoder|cross)")


class UsualState(NamedTuple):
    pairs: list[StatePair]
    doubtful: list[StatePair]
    """Pairs whose names and graph suit both state and a model's plain input and result. They are left out."""
    forgetful: list[StatePair]
    """Those of `pairs` that are caches whose new value holds nothing of the old one."""


def usual_state(graph: Graph) -> UsualState:
    proposed: dict[str, tuple[StatePair, StatePair]] = {}
    for pattern in _USUAL_NAMES:
        for pair in matching_pairs(graph, pattern):
            if pair.input not in graph.fixed_values:
                proposed.setdefault(pair.input, (pair, pattern))
    found = {name: pair for name, (pair, _) in proposed.items() if _STATE_WORDS.search(name)}
    # A decoder that reads a cross-attention cache doesn't renew it, though a merged one has empty outputs of its name.
    read = {name for node in graph.nodes for name in node.inputs}
    found |= {name: StatePair(None, name) for name in graph.inputs if CROSS_ATTENTION.match(name) and name in read}
    if not found:
        return UsualState([], [], [])
    sources = _value_sources(graph)
    caches, data = set(found), {name for name in graph.inputs if name in read and name not in proposed}
    doubtful = []
    for name, (pair, pattern) in proposed.items():
        own = sources.get(pair.output or "", set())
        if name in caches or name not in own or not _keeps_its_form(graph, pair):
            continue
        # A model's result depends on its caches, and a counter doesn't.
        is_counter = caches.isdisjoint(own) and _is_added_to(graph, pair)
        if data and (is_counter or (pattern in _RENEWING_NAMES and (caches.isdisjoint(own) or data & own))):
            found[name] = pair
        else:
            doubtful.append(pair)
    # With a fixed value, the user may have chosen a merged decoder's branch for the prompt, which reads no cache.
    renewed = [pair for name, pair in found.items() if pair.output and (name in read or not graph.fixed_values)]
    forgetful = [pair for pair in renewed if pair.input not in sources[pair.output or ""] and _is_cache(graph, pair)]
    return UsualState(list(found.values()), doubtful, forgetful)


def matching_pairs(graph: Graph, pattern: StatePair) -> Iterator[StatePair]:
    """The pairs that fit the pattern, whose * stands for the same text in the output's name as in the input's."""
    before, star, after = pattern.input.partition("*")
    outputs = set(graph.outputs)
    for name in graph.inputs:
        middle = name[len(before) : len(name) - len(after)] if star else ""
        if name == before + middle + after:
            renewed_by = pattern.output and pattern.output.replace("*", middle)
            if renewed_by is None or (renewed_by in outputs and renewed_by != name):
                yield StatePair(renewed_by, name)


def _value_sources(graph: Graph) -> dict[str, set[str]]:
    """For each output, the inputs whose values it depends on, and not only their shapes. O(edges), on bit sets."""
    bits = {name: 1 << position for position, name in enumerate(graph.inputs)}
    for node in graph.nodes:
        joined = 0
        for name in node.inputs if node.op not in ("Shape", "Size") else ():
            joined |= bits[name]
        bits.update(dict.fromkeys(node.outputs, joined))
    return {output: {name for name in graph.inputs if bits.get(output, 0) & bits[name]} for output in graph.outputs}


def _keeps_its_form(graph: Graph, pair: StatePair) -> bool:
    """Whether the output is like the input, with no open size but a batch. A feed has a length too."""
    old, new = graph.tensors[pair.input], graph.tensors[pair.output or pair.input]
    is_alike = (old.kind, old.dtype, old.assumed_shape) == (new.kind, new.dtype, new.assumed_shape)
    return is_alike and old.shape is not None and sum(not isinstance(size, int) for size in old.shape) <= 1


def _is_added_to(graph: Graph, pair: StatePair) -> bool:
    return any(
        node.op in ("Add", "Sum") and pair.input in node.inputs and pair.output in node.outputs for node in graph.nodes
    )


def _is_cache(graph: Graph, pair: StatePair) -> bool:
    """Whether the pair should hold all earlier steps. Other state may hold just the last one, as a delay does."""
    old, new = graph.tensors[pair.input], graph.tensors[pair.output or pair.input]
    is_appended_to = any(name == pair.input for name, _ in graph.growth.appended)
    return new.name.startswith("present") or (is_appended_to and old.shape != new.shape)
