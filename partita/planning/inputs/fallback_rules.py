"""Rules in Paddle Lite's format, `op_type:input1,input2:output1`, that force nodes to the fallback."""

from collections.abc import Iterator

from partita.basics.errors import did_you_mean, quoted
from partita.modelgraph.graph import Graph

# The ways to read a rule grow with its colons, so a line with thousands would take long.
_MOST_COLONS = 64
_MOST_WARNINGS = 10


def plain_rules(config: str) -> str:
    """Each rule of the config once, without comments, blank lines or margins, which mustn't change a plan's id."""
    rules: dict[str, None] = {}
    for number, line in enumerate(config.lstrip("\ufeff").splitlines(), 1):
        rule = line.strip()
        if rule and not rule.startswith("#"):
            if rule.startswith(":") or any(part.count(":") > _MOST_COLONS for part in rule.split("|")):
                raise ValueError(f"can't read line {number}. Write it like op_type:input1,input2:output1.")
            rules[rule] = None
    return "\n".join(rules)


def apply_rules(graph: Graph, config: str) -> tuple[dict[int, str], list[str]]:
    """The rule that matches each forced node, and warnings of those that match none. `config` is `plain_rules`."""
    if not config:
        return {}, []
    index = _index(graph)
    forced: dict[int, str] = {}
    unmatched = []
    for rule in _rules(config, index):
        nodes = {node for keys in _readings(rule) for node in _having(keys, index)}
        for node in nodes:
            forced.setdefault(node, rule)
        if not nodes:
            unmatched.append(rule)
    operators = {name for role, name in index if role == "op"}
    warnings = [
        f"The partition config's rule {quoted(rule)} matches no node.{_hint(rule, operators)}"
        for rule in unmatched[:_MOST_WARNINGS]
    ]
    if len(unmatched) > _MOST_WARNINGS:
        warnings.append(f"{len(unmatched):,} rules of the partition config match no node in all.")
    return forced, warnings


def _rules(config: str, index: dict[tuple[str, str], set[int]]) -> Iterator[str]:
    """A | separates rules as a newline does, unless it is in the name of a tensor that the whole line matches."""
    for line in config.split("\n"):
        if line.count(":") <= _MOST_COLONS and "|" in line and any(_having(keys, index) for keys in _readings(line)):
            yield line
        else:
            yield from filter(None, map(str.strip, line.split("|")))


def _hint(rule: str, operators: set[str]) -> str:
    if any(keys[0][1] in operators for keys in _readings(rule)):
        return " No such node has all those tensors."
    if "#" in rule:
        return " Put a comment on a line of its own."
    return did_you_mean(rule.partition(":")[0], operators)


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
