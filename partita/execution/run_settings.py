"""Turns the plan's runtime settings and the user's overrides into those that each instance runs with."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

from partita.basics.errors import InputError, printable, quoted
from partita.bundles.plan_file import MAX_IN_FLIGHT
from partita.execution.engine import EngineOptions
from partita.planning.instance_options import own_gpus
from partita.planning.plan import CompiledFor, Plan, PlannedInstance
from partita.runtime.provider_options import ProviderOption, TrustedOptions, checked_options
from partita.runtime.providers import find_provider, is_simulated
from partita.runtime.runtime_settings import Fuser, Runtime, short_name

ExecutorKind = Literal["simple", "parallel", "profiling", "default"]
EngineKind = Literal["local", "ray"]
FUSERS: tuple[str, ...] = get_args(Fuser)
EXECUTORS: tuple[str, ...] = get_args(ExecutorKind)
ENGINES: tuple[str, ...] = get_args(EngineKind)
_CHIP_OPTIONS = ("soc_model", "htp_arch", "device_type")


def engine_options(
    plan: Plan,
    *,
    fuser: Fuser | None = None,
    executor: ExecutorKind = "default",
    in_flight: int | None = None,
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    provider_option: ProviderOption = (),
) -> EngineOptions:
    """How the plan runs under the keywords of `Executor.open`."""
    runtimes = planned_runtimes(plan, fuser, provider_option)
    # Whoever turns fusion off is looking for a fault, and wants one piece at a time.
    is_unfused = all(runtime.fuser == "none" for runtime in runtimes.values())
    return EngineOptions(
        runtimes,
        overlapped=not is_unfused if executor == "default" else executor != "simple",
        in_flight=checked_in_flight(in_flight, plan.in_flight),
        steps_in_flight=in_flight or steps_in_flight(plan),
        custom_ops=[custom_ops] if isinstance(custom_ops, str | os.PathLike) else list(custom_ops),
    )


def checked_in_flight(given: int | None, default: int) -> int:
    if given is not None and not (isinstance(given, int) and 1 <= given <= MAX_IN_FLIGHT):
        raise InputError("bad-option", f"in_flight must be a whole number from 1 to {MAX_IN_FLIGHT:,}.", "in_flight")
    return given or default


def planned_runtimes(plan: Plan, fuser: Fuser | None, provider_option: ProviderOption = ()) -> dict[str, Runtime]:
    """The settings of each instance that has a subgraph, by its name."""
    trusted = TrustedOptions.parse(provider_option, device_names(plan))
    gpus, runtimes = own_gpus(plan.instances), {}
    for name in dict.fromkeys(subgraph.device for subgraph in plan.all_subgraphs):
        instance = instance_named(plan, name)
        changes = {"fuser": fuser or instance.runtime.fuser, "options": instance.runtime.options | gpus.get(name, {})}
        runtimes[name] = trusted.onto(instance.runtime.model_copy(update=changes), instance.device, name)
    return runtimes


def device_names(plan: Plan) -> set[str]:
    """The names of the plan's devices and of their instances."""
    return {name for instance in plan.instances for name in (instance.device, instance.name)}


def instance_named(plan: Plan, name: str) -> PlannedInstance:
    """The instance, or a default one, since a plan that another tool wrote may list none."""
    return next((each for each in plan.instances if each.name == name), None) or PlannedInstance(name=name, device=name)


def compiled_for(runtime: Runtime) -> CompiledFor:
    """What pieces would be compiled for, here and now."""
    options, provider = checked_options(runtime), find_provider(runtime.provider)
    chip = {key: options[key] for key in _CHIP_OPTIONS if key in options}
    return CompiledFor(provider=short_name(provider.name), version=provider.version, sdk=provider.sdk, chip=chip)


def check_compiled(instances: Iterable[PlannedInstance], runtimes: Mapping[str, Runtime]) -> None:
    """Refuses pieces that were compiled for another chip or version, which a provider may load wrongly or die of."""
    for instance in instances:
        if instance.compiled and instance.name in runtimes:
            _check_same(instance.name, instance.compiled, compiled_for(runtimes[instance.name]))
            if instance.compiled.shares_weights and is_simulated(runtimes[instance.name]):
                message = (
                    f"The variants on {quoted(instance.name)} share their weights, which only the chip can load, and "
                    "this machine has QNN's simulator. Run `partita compile --separate-weights` on the bundle that "
                    "they came from."
                )
                raise InputError("compiled-mismatch", message, "bundle")


def _check_same(instance: str, then: CompiledFor, now: CompiledFor) -> None:
    if (then.provider, then.sdk or then.version, then.chip) != (now.provider, now.sdk or now.version, now.chip):
        message = (
            f"The pieces of {quoted(instance)} were compiled for {then}, and would be loaded for {now}. "
            "Run `partita compile` again on the bundle that they came from, or use the same version and options."
        )
        raise InputError("compiled-mismatch", printable(message), "bundle")


def steps_in_flight(plan: Plan) -> int:
    """How many sequences' steps run at once: one for each instance, unless a memory limit was checked for fewer."""
    if any(instance.max_memory_bytes is not None for instance in plan.instances):
        return plan.in_flight
    return max(plan.in_flight, len({subgraph.device for subgraph in plan.subgraphs}))
