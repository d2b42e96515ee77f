"""Says which nodes moved between two plans."""

from partita.analysis.diffs.plan_diff import Difference, diff_plans
from partita.analysis.plain_text import difference_text
from partita.analysis.variant_results import paired, under_headings
from partita.api.argument_types import AnyPath
from partita.api.arguments import as_path, job
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.bundles.opened_plan import open_variants


class DifferenceResult(Difference, Result):
    variants: dict[str, "DifferenceResult"] = {}
    """The result for each variant, by name. The other fields are those of the first variant."""

    def text(self, everything: bool = False) -> str:
        if self.variants:
            return under_headings({name: each.text(everything) for name, each in self.variants.items()})
        return difference_text(self, everything)


@job
def diff(before: AnyPath, after: AnyPath, *, progress: Progress = no_progress) -> DifferenceResult:
    """What moved from one bundle to the other, and what that cost. Nodes are matched by structure, not by name."""
    old = open_variants(as_path(before, "before"), "first bundle")
    new = open_variants(as_path(after, "after"), "second bundle")
    progress("matching", None)
    results = {name: DifferenceResult(**dict(diff_plans(*plans))) for name, plans in paired(old, new).items()}
    first = next(iter(results.values()))
    return first.model_copy(update={"variants": results}) if len(results) > 1 else first
