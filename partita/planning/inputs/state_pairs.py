"""The state that `--state` names: the inputs that last from one call to the next, and the outputs that renew them."""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from partita.basics.errors import InputError, did_you_mean, listed, printable, quoted
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.graph import Graph
from partita.modelgraph.open_sizes import open_axes
from partita.planning.inputs.plan_options import AUTO_STATE, StatePair
from partita.planning.inputs.usual_state import CROSS_ATTENTION, matching_pairs, usual_state

_SOME_LENGTH = 256
"""A length of a cache that every decoder's table of positions has room for."""
_FORGETS = (
    "the output doesn't depend on the input, so it holds only the new tokens, and each step would lose the earlier "
    "ones. Export the model so that it gives the whole cache. If only the last step should be kept, name the pair."
)


def state_pairs(graph: Graph, patterns: Sequence[StatePair]) -> list[StatePair]:
    """The pairs that the `state` option matches, in the order of the model's inputs. A named pair wins over `auto`.

    A fixed cache implies `auto`, and is state whatever they say. No output replaces it, since its rows are written in
    place.
    """
    fixed = {each.input for each in graph.cache.tensors} if graph.cache else set()
    found = {name: StatePair(None, name) for name in fixed}
    for pattern in patterns:
        if pattern == AUTO_STATE:
            continue
        if not (matches := list(matching_pairs(graph, pattern))):
            raise _no_match_error(graph, pattern)
        if graph.cache:
            _check_fits_cache(graph.cache, matches)
        for pair in (each for each in matches if each.input not in fixed):
            if fault := _fault(graph, pair) or (pair.output and _merged_fault(graph, pair)):
                raise _bad(f"{quoted(str(pair))} can't be state: {fault}")
            if found.setdefault(pair.input, pair) != pair:
                raise _bad(f"Two different state settings name the input {quoted(pair.input)}. Remove one.")
    if AUTO_STATE in patterns or fixed:
        proposed, _, forgetful = usual_state(graph)
        usual = [pair for pair in proposed if pair.input not in found]
        if not (usual or found):
            raise _bad("--state auto found no output that is named after an input. Write --state OUTPUT=INPUT.")
        for pair in usual:
            if fault := _fault(graph, pair) or _merged_fault(graph, pair) or (_FORGETS if pair in forgetful else None):
                raise _bad(f"--state auto found {quoted(str(pair))}, which can't be state: {fault}")
            found[pair.input] = pair
    for output, count in Counter(pair.output for pair in found.values()).items():
        if output and count > 1:
            raise _bad(f"The output {quoted(output)} is the state of {count} inputs. It can renew only one.")
    return [found[name] for name in dict.fromkeys(graph.inputs) if name in found]


def usual_pairs(graph: Graph) -> list[StatePair]:
    """The pairs that `auto` would find, or none if it would fail."""
    pairs, _, forgetful = usual_state(graph)
    return [] if forgetful or any(_fault(graph, pair) or _merged_fault(graph, pair) for pair in pairs) else pairs


def cache_options(graph: Graph) -> dict[str, Any]:
    """The options that would make a decoder static, if its cache grows: `cache`, and `dim` for the state that stays."""
    appenders = [node for node in graph.nodes if node.op == "Concat" or "Attention" in node.op]
    appended = {(output, name) for node in appenders for output in node.outputs for name in node.inputs}
    # --cache needs the whole model. A bundle's stored graph tells only by its removed nodes that it is a part.
    is_part = "outside the part" in graph.removed_nodes.values()
    pairs = [] if graph.cache or is_part else usual_pairs(graph)
    if not any(not graph.tensors[pair.input].is_static and pair in appended for pair in pairs):
        return {}
    staying = (pair.input for pair in pairs if not pair.output)
    labels = (label for name in staying for axis, label in open_axes(name, graph.tensors[name].shape) if axis)
    dims = [f"{label}={graph.assumed_dimensions.get(label, 1)}" for label in dict.fromkeys(labels)]
    return {"cache": _SOME_LENGTH, "dim": dims}


def left_out_state(graph: Graph, patterns: Sequence[StatePair], pairs: Collection[StatePair]) -> list[str]:
    """A warning for what may be state too, where `auto` can't tell."""
    taken = {name for pair in pairs for name in pair}
    doubtful = (
        [str(pair) for pair in usual_state(graph).doubtful if taken.isdisjoint(pair)] if AUTO_STATE in patterns else []
    )
    return [
        f"--state auto left out {listed(doubtful, 3)}, which may be a plain input and result, so each step must feed "
        f"it. If it is state, add --state {printable(shlex.quote(first))}."
        for first in doubtful[:1]
    ]


def _check_fits_cache(cache: FixedCache, pairs: Sequence[StatePair]) -> None:
    outputs = {each.input: each.output for each in cache.tensors}
    for pair in pairs:
        if pair.input in (*cache.token_axes, cache.mask, cache.positions):
            raise _bad(f"{quoted(pair.input)} can't be state, since with --cache each step gives its own.")
        if pair.output and outputs.get(pair.input, pair.output) != pair.output:
            raise _bad(
                f"{quoted(str(pair))} can't be state: the model appends to that input for "
                f"{quoted(outputs[pair.input])}. Remove the setting, since --cache finds the pairs."
            )


def _no_match_error(graph: Graph, pattern: StatePair) -> InputError:
    output, name, shown = pattern.output or "", pattern.input, quoted(str(pattern))
    if "*" in name:
        return _bad(f"The state {shown} matches no input{' that has such an output' * bool(output)}.")
    if output == name:
        return _bad(f"The state {shown} never changes. Write only {quoted(name)}.")
    if name in graph.outputs and output in graph.inputs:
        return _bad(f"The state {shown} is the wrong way round. Write {quoted(f'{name}={output}')}.")
    role, wrong, names = ("output", output, graph.outputs) if name in graph.inputs else ("input", name, graph.inputs)
    return _bad(f"The model has no {role} {quoted(wrong)}, which --state names.{did_you_mean(wrong, names)}")


def _fault(graph: Graph, pair: StatePair) -> str | None:
    """Why the pair can't be state, as a clause that follows a colon. None if it can."""
    old, new = graph.tensors[pair.input], graph.tensors[pair.output or pair.input]
    if pair.input in graph.fixed_values:
        return "its value is fixed. Remove that --value."
    if {old.kind, new.kind} != {"tensor"}:
        return "only a tensor can, and no sequence, optional or map."
    if old.dtype and new.dtype and old.dtype != new.dtype:
        return printable(f"the output is {new.dtype}, and the input {old.dtype}.")
    if new.constant and 0 in (new.shape or ()) and any(pair.input in node.inputs for node in graph.nodes):
        return (
            "the output is always empty, as a merged decoder's cross-attention cache is, so the state would be lost "
            "after one step. Name the input alone, so that it stays, or use --state auto."
        )
    if old.shape is None or new.shape is None:
        return None
    if len(old.shape) != len(new.shape):
        return f"the output has rank {len(new.shape)}, and the input {len(old.shape)}."
    for axis, (taken, given) in enumerate(zip(old.shape, new.shape, strict=True)):
        if isinstance(taken, int) and isinstance(given, int) and taken != given:
            return (
                f"along axis {axis} the output has size {given}, and the input is fixed at {taken}, so it would not "
                "fit after one step. For a decoder with static shapes, give --cache N in place of the sizes of its "
                "past, mask and tokens. Otherwise leave that size open."
            )
    return None


def _merged_fault(graph: Graph, pair: StatePair) -> str | None:
    """One branch of a merged decoder makes the cross-attention cache, and the other gives an empty one in its place."""
    for node in graph.nodes if CROSS_ATTENTION.match(pair.input) else ():
        switch = node.operands[0] if node.op == "If" and node.operands else None
        if switch and switch.name in graph.inputs and pair.input in node.inputs:
            flag = printable(f"--value {shlex.quote(switch.name)}=")
            return (
                "this merged decoder makes that cache in its first step only, so later steps would be wrong. "
                f"Make one bundle with {flag}false for the prompt, and one with {flag}true --state auto for the tokens."
            )
    return None


def _bad(message: str) -> InputError:
    return InputError("bad-option", message, "state")
