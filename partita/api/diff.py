"""Says which nodes moved between two plans."""

from partita.analysis.diffs.plan_diff import Difference, diff_plans
from partita.analysis.plain_text import difference_text
from partita.api.argument_types import AnyPath
from partita.api.arguments import as_path, job
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.bundles.opened_plan import open_plan


class DifferenceResult(Difference, Result):
    def text(self, everything: bool = False) -> str:
        return difference_text(self, everything)


@job
def diff(before: AnyPath, after: AnyPath, *, progress: Progress = no_progress) -> DifferenceResult:
    """What moved from one bundle to the other, and what that cost. Nodes are matched by structure, not by name."""
    plans = open_plan(as_path(before, "before"), "first bundle"), open_plan(as_path(after, "after"), "second bundle")
    progress("matching", None)
    return DifferenceResult(**dict(diff_plans(*plans)))
