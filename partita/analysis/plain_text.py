"""Reasons, advice, comparisons and differences as plain text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from partita.analysis.accuracy_text import decibels, evidence
from partita.analysis.comparison import Comparison, Figures
from partita.analysis.diffs.plan_diff import Difference, MovedNode, PlacedNode
from partita.analysis.phrases import ASSUMED_TIMES, CAUSE_LABELS, UNCHECKED, op_counts, signed
from partita.analysis.results import Advice, Explanation, NodeReasons, Reason, ReasonGroup, Suggestion
from partita.basics.errors import printable, quoted
from partita.basics.quantities import counted, duration, size
from partita.basics.text_tables import text_table
from partita.planning.plan import Accuracy

# How much is shown without --all. More tells more, and pushes what matters most off the terminal's screen.
_MAX_ROWS = 8
_MAX_NODES = 20
_MAX_SUGGESTIONS = 5
_FLOOR = "a floor, since the full search may gain more; see --replan"
_BASES = {
    "replanned": "planned again",
    "screened": "screened without a full search; see --replan",
    "estimate": "an estimate: the bundle lacks the model",
}


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)


def _table(rows: Sequence[Sequence[str]], text_columns: int, last: Sequence[str] = ()) -> list[str]:
    """The lines of a table. `last` is a column of prose, which follows the numbers."""
    lines = text_table(rows, text_columns).split("\n")
    width = max(map(len, lines))
    return [f"{line:{width}}  {prose}".rstrip() for line, prose in zip(lines, last, strict=True)] if last else lines


def _more_line(count: int, shown: int | None, noun: str) -> list[str]:
    return [f"... and {counted(count - shown, f'more {noun}')}. --all lists them."] if shown and count > shown else []


def explanation_text(explanation: Explanation, everything: bool = False) -> str:
    """Lists the groups of reasons, under a heading for each device and cause."""
    most = None if everything else _MAX_ROWS
    sections: dict[tuple[str, str], list[ReasonGroup]] = {}
    for group in explanation.groups:
        # A device of lower priority that simply wasn't needed is left out. One that a search found too slow is shown.
        if everything or group.passed_over or group.cause == "cost":
            sections.setdefault((group.device, CAUSE_LABELS[group.cause]), []).append(group)
    lines = [f"Plan {explanation.plan_id} by {explanation.partitioner}.", *explanation.accuracy_notes]
    if not any(group.passed_over for group in explanation.groups):
        lines.append("No node was kept off a device of higher priority.")
    for (device, label), groups in sections.items():
        total = counted(sum(len(group.nodes) for group in groups), "node")
        rows = [(op_counts(group.ops, 3), f"{len(group.nodes):,}", duration(group.ms)) for group in groups[:most]]
        lines += ["", f"Not on {device}, {label}: {total}, {duration(sum(group.ms for group in groups))}"]
        table = _table(rows, 1, [group.message for group in groups[:most]])
        lines += [f"  {line}" for line in table + _more_line(len(groups), most, "group")]
    return _text([*lines, *([""] if explanation.notes else []), *explanation.notes])


def nodes_text(explanation: Explanation, everything: bool = False) -> str:
    """Lists each node with where it is, and why it is not on each other device."""
    most = None if everything else _MAX_NODES
    lines = [line for node in explanation.nodes[:most] for line in _node_lines(node)]
    return _text(lines + _more_line(len(explanation.nodes), most, "node"))


def _node_lines(node: NodeReasons) -> Iterator[str]:
    if node.instance is None:
        yield f"{quoted(node.name)} is on no device: planning removed it ({node.removed})."
        return
    part = f", as {quoted(node.planned_as)}" if node.planned_as else ""
    where = f"{node.instance}{part}, in subgraph {node.subgraph}"
    yield f"{quoted(node.name)} ({node.op}) is on {where}: {duration(node.ms)}."
    yield from (f"  {reason.device}, {_clause(reason)}" for reason in node.reasons)


def _clause(reason: Reason) -> str:
    return f"{CAUSE_LABELS[reason.cause]}: {reason.message}"


def advice_text(advice: Advice, everything: bool = False) -> str:
    most = None if everything else _MAX_SUGGESTIONS
    start = f"a {advice.objective.measure} of {duration(advice.ms)} in {counted(advice.subgraphs, 'subgraph')}"
    lines = [f"Advice, from {_subgraphs_and_fallback_nodes(advice) if advice.assumed_times else start}:"]
    lines += [f"warning: {warning}" for warning in advice.warnings]
    # The best of each kind is shown, however many operators rank above it.
    best_of_each_kind = {each.kind: number for number, each in reversed(list(enumerate(advice.suggestions)))}.values()
    shown = [
        each
        for number, each in enumerate(advice.suggestions)
        if not most or number < most or number in best_of_each_kind
    ]
    for number, each in enumerate(shown, 1):
        basis = _FLOOR if each.is_floor and not advice.assumed_times else _BASES[each.basis]
        lines += [f"{number:2}. {each.title}", f"    {_outcome(advice, each)}; {basis}.", f"    {each.how}"]
        lines += [f"    {UNCHECKED}"] * each.accuracy_unchecked
    lines += (
        _more_line(len(advice.suggestions), len(shown), "suggestion") if shown else ["No change that was tried helps."]
    )
    return _text([*lines, *advice.notes])


def _outcome(advice: Advice, each: Suggestion) -> str:
    if advice.assumed_times:
        return f"Leaves {_subgraphs_and_fallback_nodes(each)}"
    if not each.saves_time:
        return f"Saves {counted(each.subgraphs_saved, 'subgraph')}, and leaves {each.subgraphs:,}"
    gain = f"Gains {'at least ' * each.is_floor}{duration(each.gain_ms)} ({each.gain_ms / advice.ms:.1%})"
    return f"{gain}: {duration(each.after_ms)} in {counted(each.subgraphs, 'subgraph')}"


def _subgraphs_and_fallback_nodes(plan: Advice | Suggestion) -> str:
    return f"{counted(plan.subgraphs, 'subgraph')} and {counted(plan.fallback_nodes, 'node')} on the fallback"


def comparison_text(comparison: Comparison) -> str:
    def cells(figures: Figures | None) -> tuple[str, ...]:
        if figures is None:
            return ("-",) * 5
        times = duration(figures.latency_ms), duration(figures.period_ms)
        return *times, f"{figures.subgraphs:,}", f"{figures.fallback_nodes:,}", size(figures.moved_bytes)

    header = ("partitioner", "latency", "period", "subgraphs", "fallback nodes", "handed over", "planning")
    table: list[Sequence[str]] = [header]
    table += [(each.partitioner, *cells(each.figures), f"{each.planning_s:.2f} s") for each in comparison.results]
    if comparison.fallback_alone:
        table.append(("(the fallback alone)", *cells(comparison.fallback_alone), ""))
    if any(each.accuracy for each in comparison.results):
        reached = [_accuracy_cell(each.accuracy) if each.figures else "" for each in comparison.results]
        last = ["accuracy", *reached, *[""] * bool(comparison.fallback_alone)]
    else:
        last = []
    bound = duration(comparison.lower_bound_ms)
    errors = [f"{each.partitioner}: {' '.join(each.error.splitlines())}" for each in comparison.results if each.error]
    verdict = f"Best for {comparison.objective}: {comparison.best}. No plan is below {bound}."
    return _text([*[ASSUMED_TIMES] * (comparison.basis == "assumed"), *_table(table, 1, last), verdict, *errors])


def _accuracy_cell(accuracy: Accuracy | None) -> str:
    if accuracy is None:
        return "not checked"
    kept_off = counted(sum(accuracy.kept_off.values()), "node")
    return f"{decibels(accuracy.worst_db)}, with {kept_off} kept off; {evidence(accuracy)}"


def difference_text(difference: Difference, everything: bool = False) -> str:
    before, after = difference.before, difference.after
    table = [("", "before", "after", "change")]
    times = {"latency": "latency_ms", "period": "period_ms"}
    times |= {"in nodes": "node_ms", "in launches": "launch_ms", "in transfers": "transfer_ms"}
    for label, name in times.items():
        old, new = getattr(before, name), getattr(after, name)
        table.append((label, duration(old), duration(new), signed(round(new - old, 9))))
    table.append(
        ("subgraphs", f"{before.subgraphs:,}", f"{after.subgraphs:,}", f"{after.subgraphs - before.subgraphs:+,}")
    )
    counts = {"moved": len(difference.moved), "added": len(difference.added), "removed": len(difference.removed)}
    tally = ", ".join(f"{count:,} {verb}" for verb, count in {**counts, "stayed": difference.stayed}.items())
    renamed = f" {difference.renamed:,} have new names, and were matched by structure." if difference.renamed else ""
    caveat = [ASSUMED_TIMES] * (before.assumed_times or after.assumed_times)
    lines = [*caveat, *_table(table, 1), f"Nodes: {tally}.{renamed}"]
    if before.accuracy or after.accuracy:
        lines += [
            f"Accuracy before: {_accuracy_cell(before.accuracy)}.",
            f"Accuracy after: {_accuracy_cell(after.accuracy)}.",
        ]
    most = None if everything else _MAX_ROWS
    by_route: dict[tuple[str, str], list[MovedNode]] = {}
    for move in sorted(difference.moved, key=lambda move: -abs(move.after.ms - move.before.ms)):
        by_route.setdefault((move.before.instance, move.after.instance), []).append(move)
    for (source, target), moves in by_route.items():
        change = signed(sum(move.after.ms - move.before.ms for move in moves))
        lines += ["", f"From {source} to {target}: {_ops([move.after for move in moves])}, {change} in nodes"]
        rows = [(_names(move), move.after.op, signed(move.after.ms - move.before.ms)) for move in moves[:most]]
        why = [_why_moved(move) for move in moves[:most]]
        lines += [f"  {line}" for line in _table(rows, 2, why) + _more_line(len(moves), most, "node")]
    for verb, nodes in (("Added", difference.added), ("Removed", difference.removed)):
        if nodes:
            lines += ["", f"{verb}: {_ops(nodes)}, {duration(sum(node.ms for node in nodes))}"]
            largest = sorted(nodes, key=lambda node: -node.ms)[:most]
            listing = _table([(node.name, node.op, node.instance, duration(node.ms)) for node in largest], 3)
            lines += [f"  {line}" for line in listing + _more_line(len(nodes), most, "node")]
    return _text(lines)


def _why_moved(move: MovedNode) -> str:
    """The more informative of the two plans' reasons, which is a constraint sooner than a cost or mere priority.

    For a node that became supported, the old plan's refusal says more than the new plan's order of priority.
    """
    sides = [(prefix, reason) for prefix, reason in (("", move.reason), ("was ", move.earlier_reason)) if reason]
    sides.sort(key=lambda side: (side[1].cause == "priority", side[1].cost_ms is not None))
    return sides[0][0] + _clause(sides[0][1]) if sides else ""


def _ops(nodes: Sequence[PlacedNode]) -> str:
    return f"{counted(len(nodes), 'node')} ({op_counts(dict(Counter(node.op for node in nodes).most_common()))})"


def _names(move: MovedNode) -> str:
    return move.after.name if move.after.name == move.before.name else f"{move.after.name} (was {move.before.name})"
