"""How much of a plan's state crosses to a device at each step, in sentences."""

from collections import Counter
from collections.abc import Iterator

from partita.basics.errors import printable
from partita.basics.quantities import size
from partita.planning.plan import Plan


def crossing_lines(plan: Plan) -> Iterator[str]:
    """A sentence for each instance, other than the host's CPU, that uses state which the host keeps."""
    hosted = {each.input: each for each in plan.state if each.device is None}
    renewing = {each.output: each.input for each in plan.state}
    renewing |= {each.output: each.input for each in plan.cache.tensors} if plan.cache else {}
    taken, given, reasons = Counter[str](), Counter[str](), dict[str, str | None]()
    for tensor in plan.tensors:
        if tensor.role == "input" and tensor.name in hosted:
            for instance in {plan.subgraphs[reader].device for reader in tensor.readers}:
                taken[instance] += tensor.bytes
                reasons.setdefault(instance, hosted[tensor.name].reason)
        elif tensor.role == "output" and tensor.writer is not None and renewing.get(tensor.name) in hosted:
            given[plan.subgraphs[tensor.writer].device] += tensor.bytes
    for each in plan.instances:
        if each.name in taken and not (each.fallback and each.runtime.is_cpu):
            back = f", and {size(given[each.name])} comes back" if given[each.name] else ""
            why = f", since {reasons[each.name]}" if reasons[each.name] else ""
            yield printable(f"At each step, {size(taken[each.name])} of state crosses to {each.name}{back}{why}.")
