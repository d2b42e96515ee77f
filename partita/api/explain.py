"""Says why each node is where it is, and what would make the plan better."""

from pydantic import Field

from partita.analysis.advice.advisor import advise
from partita.analysis.plain_text import advice_text, explanation_text, nodes_text
from partita.analysis.reasons.node_reasons import explain_plan
from partita.analysis.results import Advice, Explanation
from partita.analysis.variant_results import under_headings
from partita.api.argument_types import AnyPath
from partita.api.arguments import as_path, check_number, job
from partita.basics.errors import InputError
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.bundles.opened_plan import open_variants


class ExplanationResult(Explanation, Result):
    advice: Advice | None = None
    is_whole: bool = Field(True, exclude=True)
    """Whether all nodes were explained, rather than only those that were asked about."""
    variants: dict[str, "ExplanationResult"] = {}
    """The result for each variant, by name. The other fields are those of the first variant."""

    def text(self, everything: bool = False) -> str:
        if self.variants:
            return under_headings({name: each.text(everything) for name, each in self.variants.items()})
        reasons = (explanation_text if self.is_whole else nodes_text)(self, everything)
        return f"{reasons}\n{advice_text(self.advice, everything)}" if self.advice else reasons


@job
def explain(
    bundle: AnyPath,
    node: str | None = None,
    *,
    advice: bool = True,
    replan: int | None = None,
    variant: str | None = None,
    progress: Progress = no_progress,
) -> ExplanationResult:
    """The reasons for all nodes, with advice; or only for `node`, which is a name, an operator or a glob.

    `replan` is how many of the most promising changes get a full search. Without `variant`, all are explained.
    """
    check_number(replan or 0, "replan")
    results, faults = {}, []
    for name, opened in open_variants(as_path(bundle, "bundle"), only=variant).items():
        progress("explaining", None)
        try:
            reasons = explain_plan(opened, node)
        except InputError as error:
            # The node may be in a branch that only another variant takes.
            faults.append(error)
            continue
        advised = advise(opened, progress, replan and int(replan)) if advice and node is None else None
        results[name] = ExplanationResult(**dict(reasons), advice=advised, is_whole=node is None)
    if not results:
        raise faults[0]
    first = next(iter(results.values()))
    return first.model_copy(update={"variants": results}) if results.keys() - {"", variant} else first
