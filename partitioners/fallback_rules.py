"""Rules in Paddle Lite's format, `op_type:input1,input2:output1`, that force nodes to the fallback."""

from collections.abc import Iterator

from modelgraph.errors import InputError, did_you_mean, quoted
from modelgraph.graph import Graph

_MOST_COLONS = 64


def apply_rules(graph: Graph, config: str) -> tuple[dict[int, str], list[str]]:
    """The rule that matches each forced node, and a warning for each rule that matches nothing."""
    lines = [(number, line.strip()) for number, line in enumerate(config.lstrip("\ufeff").splitlines(), 1)]
    rules = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not rules:
        return {}, []
    index = _index(graph)
    forced: dict[int, str] = {}
    warnings = []
    for number, rule in rules:
        if rule.startswith(":") or rule.count(":") > _MOST_COLONS:
            message = f"Can't read line {number} of the partition config. Write it like op_type:input1,input2:output1."
            raise InputError("bad-option", message, "partition_config")
        nodes = {node for keys in _readings(rule) for node in _having(keys, index)}
        forced.update(dict.fromkeys(nodes - forced.keys(), rule))
        if not nodes:
            op = rule.partition(":")[0].strip()
            operators = [name for role, name in index if role == "op"]
            hint = " No such node has all those tensors." if op in operators else did_you_mean(op, operators)
            warnings.append(f"Line {number} of the partition config, {quoted(rule)}, matches no node.{hint}")
    return forced, warnings


def _index(graph: Graph) -> dict[tuple[str, str], set[int]]:
    index: dict[tuple[str, str], set[int]] = {}
    for position, node in enumerate(graph.nodes):
        keys = [("op", node.op), *(("op", member.op) for member in node.members)]
        keys += [("in", name) for name in (*node.inputs, *node.weights)]
        keys += [("out", name) for name in node.outputs]
        for key in keys:
            index.setdefault(key, set()).add(position)
    return index


def _having(keys: list[tuple[str, str]], index: dict[tuple[str, str], set[int]]) -> set[int]:
    return set.intersection(*sorted((index.get(key, set()) for key in keys), key=len))


def _readings(rule: str) -> Iterator[list[tuple[str, str]]]:
    """Each way to split a rule in three, since operators and tensors may have colons too ("input:0")."""
    parts = rule.split(":")
    for first in range(1, min(len(parts), 2) + 1):
        for second in range(first, len(parts) + 1):
            if second == first < len(parts):
                continue
            op, inputs, outputs = (":".join(span) for span in (parts[:first], parts[first:second], parts[second:]))
            yield [("op", op.strip()), *_tensors("in", inputs), *_tensors("out", outputs)]


def _tensors(role: str, names: str) -> list[tuple[str, str]]:
    return [(role, name.strip()) for name in names.split(",") if name.strip()]
