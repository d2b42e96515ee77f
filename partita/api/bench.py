"""Measures a bundle beside the whole model."""

from typing import Unpack

from partita.api.argument_types import LONGEST_SECONDS, AnyInputs, AnyModel, AnyPath
from partita.api.arguments import as_list, as_path, check_number, job, model_file
from partita.api.run import ExecutorKeywords, executor_keywords, feed_of
from partita.basics.errors import printable
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.basics.text_tables import text_table
from partita.bundles.bundle import open_bundle
from partita.bundles.plan_file import variant_named
from partita.execution.declined_nodes import Declined
from partita.execution.executor import Executor
from partita.execution.loaded_piece import check_runnable
from partita.execution.profiler.benchmark import TimeComparison, WholeModelJobs, compare_times
from partita.execution.profiler.stopwatch import MeasuredTime
from partita.execution.run_settings import instance_named, planned_runtimes
from partita.execution.verification.whole_model import WholeModel, model_before, planned_model
from partita.feeds.variant_picker import VariantPicker
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import usable_cores
from partita.runtime.value_text import form_of, named_forms


class BenchResult(Result):
    latency: TimeComparison
    period: TimeComparison
    in_flight: int
    cores: int
    inputs: dict[str, str]
    declined: list[Declined]
    warnings: list[str]
    assumed_times: bool = False
    """Whether the predicted times rest on assumed speeds."""

    def text(self) -> str:
        latency, period = self.latency, self.period
        rate = f"{1e3 / period.predicted_ms:.4g}" if period.predicted_ms else "-"
        rows = [
            ["", "latency, ms", "throughput, per s"],
            ["plan", _latency(latency.plan), _rate(period.plan)],
            ["whole model", _latency(latency.whole_model), _rate(period.whole_model)],
            ["plan's speed-up", f"{latency.speedup:.2f}x", f"{period.speedup:.2f}x"],
        ]
        for name, alone in latency.on_provider.items():
            streamed = period.on_provider[name]
            rows.append([f"whole model on {printable(name)} ({alone.provider})", _latency(alone), _rate(streamed)])
            rows.append(["plan's speed-up", f"{alone.speedup:.2f}x", f"{streamed.speedup:.2f}x"])
        title = "plan, predicted" + " from assumed speeds" * self.assumed_times
        rows.append([title, f"{latency.predicted_ms:.4g}", rate])
        return (
            f"{text_table(rows)}\n"
            f"Medians, with quartiles in brackets, on {self.cores} cores. The stream has {self.in_flight} in flight.\n"
            f"The whole model's best settings: {latency.whole_model.settings} for latency, "
            f"{period.whole_model.settings} for throughput.\nInputs: {named_forms(self.inputs)}.\n"
        )


@job
def bench(
    bundle: AnyPath,
    model: AnyModel,
    inputs: AnyInputs | None = None,
    *,
    seconds: float = 6.0,
    in_flight: int | None = None,
    variant: str | None = None,
    progress: Progress = no_progress,
    **options: Unpack[ExecutorKeywords],
) -> BenchResult:
    """The latency and throughput of the bundle, and of the whole `model` on the CPU and on each device's provider.

    Of variants, it measures the one that is named, or that `inputs` fit, or else the first.
    """
    check_number(seconds, "seconds", 1e-6, LONGEST_SECONDS)
    keywords = executor_keywords(options, as_path(bundle, "bundle"), inputs, model)
    libraries = as_list(keywords.get("custom_ops", ()))
    with open_bundle(bundle) as opened, model_file(model) as path:
        check_runnable(opened.plan)
        given = feed_of(inputs, opened.plan.inputs)
        if given and variant is None:
            plan = list(opened.plan.by_variant().values())[VariantPicker(opened.plan).pick(given)]
        else:
            plan = variant_named(opened.plan, variant)
        in_flight = plan.in_flight if in_flight is None else in_flight
        with Executor.open(opened.folder, in_flight=in_flight, **keywords) as executor:
            progress("measuring", None)
            whole, before = planned_model(path, plan), model_before(path, plan, libraries)
            feed = WholeModel(whole, plan, Runtime(), libraries, before=before).feed(given, as_priced=True)
            del before
            # A fault in the inputs shows here, with its piece's name.
            executor.run(feed)
            reference = WholeModelJobs(whole, plan, feed, keywords.get("fuser", "default"), libraries)
            runtimes = planned_runtimes(plan, keywords.get("fuser"), keywords.get("provider_option", ()))
            # A device's first instance stands for it.
            by_device = {instance_named(plan, name).device: each for name, each in reversed(runtimes.items())}
            providers = {name: each for name, each in reversed(by_device.items()) if not each.is_cpu}
            latency, period, warnings = compare_times(executor, reference, providers, in_flight, seconds)
    return BenchResult(
        latency=latency,
        period=period,
        in_flight=in_flight,
        cores=usable_cores(),
        inputs={name: form_of(value) for name, value in feed.items()},
        declined=executor.declined,
        warnings=[*executor.warnings, *warnings],
        assumed_times=plan.has_assumed_times,
    )


def _latency(timing: MeasuredTime) -> str:
    return f"{timing.median_ms:.4g} ({timing.low_ms:.4g} to {timing.high_ms:.4g})"


def _rate(timing: MeasuredTime) -> str:
    return f"{1e3 / timing.median_ms:,.1f} ({1e3 / timing.high_ms:,.1f} to {1e3 / timing.low_ms:,.1f})"
