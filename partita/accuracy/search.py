"""Searches for the cheapest set of nodes whose leaving makes a plan right."""

from collections.abc import Callable, Iterable, Sequence

from partita.accuracy.group_testing import needed_items
from partita.accuracy.narrowed_plan import Names
from partita.accuracy.pricing import Price, Pricer
from partita.accuracy.suspects import Suspect
from partita.devices.findings import Finding

# How many suspects are priced to rank them. More rank the unlikely ones better, and each simulates the plan.
_MOST_PRICED = 200
# No suspect counts as cheaper than this share of the plan's time, so that one which is free can't outrank every other.
_LEAST_COST_SHARE = 0.001


class SuspectSearch:
    """Group testing over ranked suspects. `passes` runs a trial without some nodes, and may give up by saying no."""

    def __init__(self, pricer: Pricer, passes: Callable[[Names], bool], gone: Names) -> None:
        """The nodes in `gone` have left already."""
        self._pricer, self._trial, self._gone = pricer, passes, gone

    def cheapest(self, out_of_range: Sequence[Suspect], others: Sequence[Suspect]) -> dict[str, Finding]:
        """The nodes to keep off, and why. The suspects must be enough if all of them leave.

        It finds which suspects are needed, tries to do without the costliest, and gives back the parts that aren't
        needed. Then none can be spared, but the set is the cheapest of all only where the ranking is good.
        """
        ranked = [*out_of_range, *self._ranked(others)]
        needed = self._needed(ranked)
        best = self._trimmed(needed)
        # An overflow has no other cure than that its own nodes leave.
        if replaceable := [each for each in needed if each not in out_of_range]:
            costliest = max(replaceable, key=lambda each: self._price([each]))
            rest = [each for each in ranked if each is not costliest]
            if self._passes(rest):
                best = min(best, self._trimmed(self._needed(rest)), key=self._price)
        return _findings(best)

    def _needed(self, ranked: Sequence[Suspect], besides: Sequence[Suspect] = ()) -> list[Suspect]:
        return needed_items(ranked, lambda some: self._passes([*besides, *some]))

    def _trimmed(self, needed: Sequence[Suspect]) -> list[Suspect]:
        """Only the parts that are needed of each suspect, the costliest suspect first."""
        kept = list(needed)
        for suspect in sorted((each for each in needed if each.parts), key=lambda each: self._price([each]))[::-1]:
            position = kept.index(suspect)
            rest = [each for each in kept if each is not suspect]
            kept[position : position + 1] = self._needed(self._ranked(suspect.parts), rest)
        return kept

    def _ranked(self, suspects: Sequence[Suspect]) -> list[Suspect]:
        """The most suspicion for the time that it costs comes first."""
        likely = sorted(suspects, key=lambda each: each.suspicion, reverse=True)
        base_ms = self._price([]).objective_ms

        def worth(suspect: Suspect) -> tuple[float, float]:
            cost_ms = max(self._price([suspect]).objective_ms - base_ms, _LEAST_COST_SHARE * base_ms) or 1.0
            return suspect.suspicion / cost_ms, -cost_ms

        return [*sorted(likely[:_MOST_PRICED], key=worth, reverse=True), *likely[_MOST_PRICED:]]

    def _passes(self, suspects: Sequence[Suspect]) -> bool:
        return self._trial(self._gone | _names(suspects))

    def _price(self, suspects: Sequence[Suspect]) -> Price:
        return self._pricer.price(self._gone | _names(suspects))


def _findings(suspects: Sequence[Suspect]) -> dict[str, Finding]:
    """A node that several suspects have gets the finding of the first."""
    return {name: finding for each in reversed(suspects) for name, finding in each.findings.items()}


def _names(suspects: Iterable[Suspect]) -> Names:
    return frozenset(name for each in suspects for name in each.findings)
