"""The state that `--state` names: the inputs that last from one call to the next, and the outputs that renew them."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from partita.basics.errors import InputError, did_you_mean, printable, quoted
from partita.modelgraph.graph import Graph, Tensor
from partita.planning.inputs.plan_options import AUTO_STATE, StatePair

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
# Names like image_out=image say nothing of state, so the input's name must.
_STATE_WORDS = re.compile(r"past|cache|state|hidden|cell|mem|(^|_)([hck]0?|v|kv)(_|\d|$)", re.IGNORECASE)
_CROSS_ATTENTION = re.compile(r"past.*(encoder|cross)")


def state_pairs(graph: Graph, patterns: Sequence[StatePair]) -> list[StatePair]:
    """The pairs that the `state` option matches, in the order of the model's inputs. A named pair wins over `auto`."""
    found: dict[str, StatePair] = {}
    for pattern in patterns:
        if pattern == AUTO_STATE:
            continue
        if not (matches := list(_matches(graph, pattern))):
            raise _no_match_error(graph, pattern)
        for pair in matches:
            if fault := _fault(graph, pair) or (pair.output and _merged_fault(graph, pair)):
                raise _bad(f"{quoted(str(pair))} can't be state: {fault}")
            if found.setdefault(pair.input, pair) != pair:
                raise _bad(f"Two different state settings name the input {quoted(pair.input)}. Remove one.")
    if AUTO_STATE in patterns:
        usual = [pair for pair in _usually_named(graph) if pair.input not in found]
        if not (usual or found):
            raise _bad("--state auto found no output that is named after an input. Write --state OUTPUT=INPUT.")
        for pair in usual:
            if fault := _fault(graph, pair) or _merged_fault(graph, pair):
                raise _bad(f"--state auto found {quoted(str(pair))}, which can't be state: {fault}")
            found[pair.input] = pair
    for output, count in Counter(pair.output for pair in found.values()).items():
        if output and count > 1:
            raise _bad(f"The output {quoted(output)} is the state of {count} inputs. It can renew only one.")
    return [found[name] for name in dict.fromkeys(graph.inputs) if name in found]


def usual_pairs(graph: Graph) -> list[StatePair]:
    """The pairs that `auto` would find, or none if it would fail."""
    pairs = _usually_named(graph)
    return [] if any(_fault(graph, pair) or _merged_fault(graph, pair) for pair in pairs) else pairs


def growing_axes(graph: Graph, pairs: Sequence[StatePair]) -> dict[str, list[int]]:
    """For each input that is renewed, the open axes along which its new value is longer than its old one."""
    state = {pair.input for pair in pairs}
    fed = {size for name in graph.inputs if name not in state for size in graph.tensors[name].shape or ()}

    def grows(old: Tensor, new: Tensor, axis: int, size: str | None) -> bool:
        # An empty batch would broadcast, and give empty outputs with no error.
        if size and re.fullmatch(r"(?!.*(seq|len|time)).*batch.*", size.lower()):
            return False
        before, after = (each.assumed_shape[axis] if each.assumed_shape else None for each in (old, new))
        if before is not None and after is not None and after > before:
            return True
        # Inference may know nothing of the operator that appends, and then only the names tell.
        renamed = (new.shape is None or new.shape[axis] != size) and not before == after == 1
        return size is not None and ("past" in size or (renamed and size not in fed))

    return {
        name: [
            axis
            for axis, size in enumerate(graph.tensors[name].shape or ())
            if not isinstance(size, int) and grows(graph.tensors[name], graph.tensors[output], axis, size)
        ]
        for output, name in pairs
        if output is not None
    }


def _usually_named(graph: Graph) -> list[StatePair]:
    found: dict[str, StatePair] = {}
    for pattern in _USUAL_NAMES:
        for pair in _matches(graph, pattern):
            if _STATE_WORDS.search(pair.input) and pair.input not in graph.fixed_values:
                found.setdefault(pair.input, pair)
    # A decoder that reads a cross-attention cache doesn't renew it, though a merged one has empty outputs of its name.
    read = {name for node in graph.nodes for name in node.inputs}
    found |= {name: StatePair(None, name) for name in graph.inputs if _CROSS_ATTENTION.match(name) and name in read}
    return list(found.values())


def _matches(graph: Graph, pattern: StatePair) -> Iterator[StatePair]:
    """The pairs that fit the pattern, whose * stands for the same text in the output's name as in the input's."""
    before, star, after = pattern.input.partition("*")
    outputs = set(graph.outputs)
    for name in graph.inputs:
        middle = name[len(before) : len(name) - len(after)] if star else ""
        if name == before + middle + after:
            renewed_by = pattern.output and pattern.output.replace("*", middle)
            if renewed_by is None or (renewed_by in outputs and renewed_by != name):
                yield StatePair(renewed_by, name)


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
                "fit after one step. Leave that size open, or export the model with a cache of a fixed size."
            )
    return None


def _merged_fault(graph: Graph, pair: StatePair) -> str | None:
    """One branch of a merged decoder makes the cross-attention cache, and the other gives an empty one in its place."""
    for node in graph.nodes if _CROSS_ATTENTION.match(pair.input) else ():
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
