"""Turns the plan's runtime settings and the user's overrides into those that each instance runs with."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from partita.basics.errors import InputError, printable, quoted
from partita.bundles.plan_file import MAX_IN_FLIGHT
from partita.planning.plan import CompiledFor, Plan, PlannedInstance
from partita.runtime.provider_options import ProviderOption, TrustedOptions, checked_options
from partita.runtime.providers import find_provider
from partita.runtime.runtime_settings import Fuser, Runtime, short_name

ExecutorKind = Literal["simple", "parallel", "profiling", "default"]
EngineKind = Literal["local", "ray"]
FUSERS: tuple[str, ...] = get_args(Fuser)
EXECUTORS: tuple[str, ...] = get_args(ExecutorKind)
ENGINES: tuple[str, ...] = get_args(EngineKind)
# Each piece has a pool of its own, and the system limits a process's threads.
_MOST_DEFAULT_THREADS = 2048
_FEW_PIECES = 3
_CHIP_OPTIONS = ("soc_model", "htp_arch", "device_type")


def planned_runtimes(plan: Plan, fuser: Fuser | None, provider_option: ProviderOption = ()) -> dict[str, Runtime]:
    """By instance, for those that have a subgraph."""
    trusted = TrustedOptions.parse(provider_option, device_names(plan))
    runtimes = {}
    for name in dict.fromkeys(subgraph.device for subgraph in plan.all_subgraphs):
        instance = instance_named(plan, name)
        runtime = instance.runtime.model_copy(update={"fuser": fuser or instance.runtime.fuser})
        runtimes[name] = trusted.onto(runtime, instance.device, name)
    return runtimes


def device_names(plan: Plan) -> set[str]:
    """Those of its devices and of their instances."""
    return {name for instance in plan.instances for name in (instance.device, instance.name)}


def instance_named(plan: Plan, name: str) -> PlannedInstance:
    """A plan that another tool wrote may list none."""
    return next((each for each in plan.instances if each.name == name), None) or PlannedInstance(name=name, device=name)


def compiled_for(runtime: Runtime) -> CompiledFor:
    """What pieces would be compiled for, here and now."""
    options, provider = checked_options(runtime), find_provider(runtime.provider)
    chip = {key: options[key] for key in _CHIP_OPTIONS if key in options}
    return CompiledFor(provider=short_name(provider.name), version=provider.version, sdk=provider.sdk, chip=chip)


def check_compiled(instances: Iterable[PlannedInstance], runtimes: Mapping[str, Runtime]) -> None:
    """A provider may load a binary for another chip without a word."""
    for instance in instances:
        if instance.compiled and instance.name in runtimes:
            _check_same(instance.name, instance.compiled, compiled_for(runtimes[instance.name]))


def _check_same(instance: str, then: CompiledFor, now: CompiledFor) -> None:
    if (then.provider, then.sdk or then.version, then.chip) != (now.provider, now.sdk or now.version, now.chip):
        message = (
            f"The pieces of {quoted(instance)} were compiled for {then}, and would be loaded for {now}. "
            "Run `partita compile` again on the bundle that they came from, or use the same version and options."
        )
        raise InputError("compiled-mismatch", printable(message), "bundle")


def chosen_executor(runtimes: dict[str, Runtime], executor: ExecutorKind) -> ExecutorKind:
    """Without fusion one is hunting a fault, and wants one piece at a time."""
    if executor != "default":
        return executor
    return "simple" if all(runtime.fuser == "none" for runtime in runtimes.values()) else "parallel"


def default_in_flight(plan: Plan, engine: EngineKind) -> int:
    """A pipeline on Ray gets one more, which waits in the object store and hides the time of Ray's own calls."""
    return min(MAX_IN_FLIGHT, plan.in_flight + (engine == "ray" and plan.in_flight > 1))


def steps_in_flight(plan: Plan, in_flight: int) -> int:
    """Sequences pipeline even in a plan for latency, unless a memory limit was checked for fewer."""
    if any(instance.max_memory_bytes is not None for instance in plan.instances):
        return in_flight
    return max(in_flight, len({subgraph.device for subgraph in plan.subgraphs}))


def default_threads(plan: Plan, cores: int, in_flight: int, overlapped: bool) -> int:
    """For a device that sets none: the cores, shared among the instances that the plan keeps busy at once."""
    work = sum(subgraph.end_ms - subgraph.start_ms for subgraph in plan.subgraphs)
    interval = max(plan.predicted.period_ms, plan.predicted.latency_ms / in_flight)
    busy = max(1, round(work / interval)) if overlapped and interval > 0 else 1
    return max(1, min(cores // busy, 1 + _MOST_DEFAULT_THREADS // max(1, len(plan.all_subgraphs))))


def instances_that_keep_memory(plan: Plan) -> set[str]:
    """Those with so few pieces that each may hold on to its buffers, and no memory limit to break by it."""
    limited = {instance.name for instance in plan.instances if instance.max_memory_bytes is not None}
    pieces = Counter(subgraph.device for subgraph in plan.all_subgraphs)
    return {name for name, count in pieces.items() if count <= _FEW_PIECES} - limited


def crowded_subgraphs(plan: Plan, runtimes: dict[str, Runtime], cores: int, in_flight: int) -> set[int]:
    """Those that the plan runs at a time when there are more threads at work than cores."""
    if in_flight > 1:
        is_crowded = sum(runtime.threads or 1 for runtime in runtimes.values()) > cores
        return set(range(len(plan.subgraphs) if is_crowded else 0))
    crowded: set[int] = set()
    running: list[int] = []
    for number, subgraph in sorted(enumerate(plan.subgraphs), key=lambda each: each[1].start_ms):
        running = [*(other for other in running if plan.subgraphs[other].end_ms > subgraph.start_ms), number]
        if len(running) > 1 and sum(runtimes[plan.subgraphs[each].device].threads or 1 for each in running) > cores:
            crowded.update(running)
    return crowded


def with_threads(runtimes: dict[str, Runtime], threads: int) -> dict[str, Runtime]:
    return {name: each.model_copy(update={"threads": each.threads or threads}) for name, each in runtimes.items()}
