"""Plans with accuracy as a constraint. It runs nothing for a plan that gives no node to a device which narrows."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from partita.accuracy.records import empty_findings, with_accuracy
from partita.basics.progress import Progress
from partita.devices.spec import DeviceList
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.variants.variant import Planned

if TYPE_CHECKING:
    from partita.accuracy.meter import Meter
    from partita.accuracy.provider_runs import ProviderRuns
    from partita.asking.provider_probe import ProviderProbe
    from partita.rewrites.choice.candidates import Variants


class AccuratePlanner:
    """Keeps what it has measured of one model for any number of plans. Its modules load only once they are needed."""

    def __init__(
        self,
        variants: "Variants",
        options: Mapping[str, Any],
        probes: "Mapping[str, ProviderProbe]",
        memory_bytes: int | None,
        progress: Progress,
    ) -> None:
        """`options` are a request's, with a `min_sqnr_db`. `probes` has the providers that are asked, by device."""
        self._variants, self._options = variants, options
        self._probes, self._memory_bytes, self._progress = probes, memory_bytes, progress

    def planned(
        self, plan: "Callable[[Variants, DeviceList], Planned]", devices: DeviceList, progress: Progress
    ) -> Planned:
        """A right plan for `devices`, from as many calls of `plan` as that takes."""
        unconstrained = plan(self._variants, devices.without_findings())
        options, models = self._options, [each.model for each in self._variants]
        samples = [each.digest for each in options["samples"]]
        wanted = empty_findings(models, options["min_sqnr_db"], options["rewrite"], samples)
        if not unconstrained.narrowing_devices:
            exact = dict.fromkeys(unconstrained.plan.outputs, math.inf)
            return with_accuracy(unconstrained, devices.without_findings(), wanted, exact)
        from partita.accuracy.judge import Judge
        from partita.accuracy.loop import AccuracyLoop

        judge = Judge(devices, wanted, options["deadline_s"], self._meter, self._provider_runs, progress)
        return AccuracyLoop(self._variants, cast(PlanOptions, options), plan, judge).made_right(unconstrained)

    @cached_property
    def _meter(self) -> "Meter":
        from partita.accuracy.feeds import feeds_for
        from partita.accuracy.meter import Meter

        return Meter(self._variants, feeds_for(self._variants, self._options), self._memory_bytes, self._progress)

    @cached_property
    def _provider_runs(self) -> "ProviderRuns":
        from partita.accuracy.provider_runs import ProviderRuns

        return ProviderRuns(self._meter, self._probes, self._progress)
