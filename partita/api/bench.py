"""Measures a bundle beside the whole model."""

from collections.abc import Mapping
from typing import Any, Unpack

from partita.api.argument_types import LONGEST_SECONDS, AnyInputs, AnyModel, AnyPath
from partita.api.arguments import as_list, as_path, check_number, job, model_file
from partita.api.run import ExecutorKeywords, executor_keywords, feed_of
from partita.basics.errors import InputError, printable
from partita.basics.progress import Progress, no_progress
from partita.basics.quantities import counted
from partita.basics.records import Result
from partita.basics.text_tables import text_table
from partita.bundles.bundle import open_bundle
from partita.bundles.plan_file import variant_named
from partita.execution.cache_engine import cache_steps
from partita.execution.declined_nodes import Declined
from partita.execution.executor import PieceExecutor
from partita.execution.loaded_piece import check_runnable
from partita.execution.profiler.benchmark import TimeComparison, WholeModelJobs, compare_times
from partita.execution.profiler.stopwatch import MeasuredTime
from partita.execution.run_settings import instance_named, planned_runtimes
from partita.execution.verification.whole_model import WholeModel, model_before, planned_model
from partita.feeds.cache_steps import Chunk, token_counts
from partita.feeds.checker import FeedChecker
from partita.feeds.original_form import filling_shapes, original_form
from partita.feeds.variant_picker import VariantPicker
from partita.planning.plan import Plan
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

    Of variants, it measures the one that is named, or that `inputs` fit, or else the first. With a fixed cache,
    made-up inputs are those of the step that fills it.
    """
    check_number(seconds, "seconds", 1e-6, LONGEST_SECONDS)
    keywords = executor_keywords(options, as_path(bundle, "bundle"), inputs, model)
    libraries = as_list(keywords.get("custom_ops", ()))
    with open_bundle(bundle) as opened, model_file(model) as path:
        check_runnable(opened.plan)
        given = feed_of(inputs, original_form(opened.plan).inputs)
        if given and variant is None:
            plan = list(opened.plan.by_variant().values())[_fitting_variant(opened.plan, given)]
        else:
            plan = variant_named(opened.plan, variant)
        in_flight = plan.in_flight if in_flight is None else in_flight
        with PieceExecutor.open(opened.folder, in_flight=in_flight, **keywords) as executor:
            progress("measuring", None)
            whole, before = planned_model(path, plan), model_before(path, plan, libraries)
            feed, own_feed = _feeds(WholeModel(whole, plan, Runtime(), libraries, before=before), plan, given, executor)
            del before
            reference = WholeModelJobs(whole, plan, feed, keywords.get("fuser", "default"), libraries)
            runtimes = planned_runtimes(plan, keywords.get("fuser"), keywords.get("provider_option", ()))
            # A device's first instance stands for it.
            by_device = {instance_named(plan, name).device: each for name, each in reversed(runtimes.items())}
            providers = {name: each for name, each in reversed(by_device.items()) if not each.is_cpu}
            latency, period, warnings = compare_times(executor, own_feed, reference, providers, in_flight, seconds)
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


def _fitting_variant(plan: Plan, given: Mapping[str, Any]) -> int:
    if not plan.cache:
        return VariantPicker(plan).pick(given)
    original = original_form(plan)
    feed = dict(zip(original.inputs, FeedChecker(original).checked(given), strict=True))
    return cache_steps(plan, plan.cache).variant_for(token_counts(plan.cache, feed)[1])


def _feeds(
    whole: WholeModel, plan: Plan, given: Mapping[str, Any] | None, executor: PieceExecutor
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The whole model's feed, and the pieces'. They run on it once, so that a fault shows with its piece's name."""
    if not (cache := plan.cache):
        feed = whole.feed(given, as_priced=True)
        executor.run(feed)
        return feed, feed
    width = plan.variant.dims[cache.dimension]
    feed = whole.made_up(filling_shapes(plan, cache)) if given is None else whole.feed(given)
    if token_counts(cache, feed)[1] > width:
        message = f"bench times one run, which takes up to {counted(width, 'token')} in this variant. Give no more."
        raise InputError("bad-input", message, "inputs")
    own_feed: dict[str, Any] = {}

    def run(chunk: Chunk) -> dict[str, Any]:
        own_feed.update(chunk.feed)
        return executor.run(chunk.feed)

    cache_steps(plan, cache).step(feed, run)
    return feed, own_feed


def _latency(timing: MeasuredTime) -> str:
    return f"{timing.median_ms:.4g} ({timing.low_ms:.4g} to {timing.high_ms:.4g})"


def _rate(timing: MeasuredTime) -> str:
    return f"{1e3 / timing.median_ms:,.1f} ({1e3 / timing.high_ms:,.1f} to {1e3 / timing.low_ms:,.1f})"
