"""The providers of an exported model, and the plans that their one session can't express."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath, PureWindowsPath

from partita.basics.errors import InputError, RunError, listed, quoted
from partita.bundles.bundle import Bundle
from partita.bundles.opened_plan import open_plan
from partita.devices.spec import Device
from partita.execution.declined_nodes import Declined, fallback_messages
from partita.execution.run_settings import compiled_for, instance_named
from partita.exporting.session_file import SessionProvider
from partita.planning.plan import CompiledFor, Plan
from partita.runtime.provider_options import checked_options, filled_options
from partita.runtime.providers import find_provider, is_simulated
from partita.runtime.runtime_settings import Runtime, short_name

CPU = "CPUExecutionProvider"
# A plan that takes at least this share of its subgraphs' total time loses too little in one session to warn of.
_NO_OVERLAP = 0.9


def session_provider(runtime: Runtime, compiled: CompiledFor | None = None) -> SessionProvider:
    """The provider as an app adds it. Options that name a file or a folder are left out."""
    name = find_provider(runtime.provider).name
    options = {key: value for key, value in checked_options(runtime).items() if not _is_path(key, value)}
    return SessionProvider(name=name, options=filled_options(name, options), compiled_for=compiled)


def _is_path(key: str, value: str) -> bool:
    has_folder = len(PurePosixPath(value).parts) > 1 or len(PureWindowsPath(value).parts) > 1
    return has_folder or key.lower().endswith(("path", "dir", "directory", "folder", "file"))


def check_providers(bundle: Bundle, runtimes: Mapping[str, Runtime]) -> list[str]:
    """Refuses a plan that one session can't express, and returns the warnings of an export as one model."""
    _check_one_instance_each(runtimes)
    return [*device_warnings(bundle, runtimes), *_overlap_warnings(bundle.plan, runtimes)]


def device_warnings(bundle: Bundle, runtimes: Mapping[str, Runtime]) -> list[str]:
    """The warnings of an export in any format. It refuses a chip that has no provider."""
    return [
        *_stand_in_warnings(bundle, runtimes),
        *_unused_warnings(bundle.plan, runtimes),
        *_left_out_warnings(runtimes),
        *_chip_warnings(runtimes),
    ]


def _unused_warnings(plan: Plan, runtimes: Mapping[str, Runtime]) -> list[str]:
    """A warning for each device that names a provider and got no nodes, since its user expects the export to use it."""
    used = {instance_named(plan, name).device for name in runtimes}
    unused = dict.fromkeys(each.device for each in plan.instances if not (each.runtime.is_cpu or each.device in used))
    return [
        f"{quoted(name)} got no nodes, so the export doesn't use it. `partita explain` says why." for name in unused
    ]


def _left_out_warnings(runtimes: Mapping[str, Runtime]) -> list[str]:
    """A warning for each instance that has options which `session_provider` leaves out."""
    return [
        f"The export leaves out {listed(keys)} of {quoted(name)}, since paths differ on the app's machine. "
        "It was checked without them."
        for name, runtime in runtimes.items()
        if (keys := [key for key, value in checked_options(runtime).items() if _is_path(key, value)])
    ]


def _chip_warnings(runtimes: Mapping[str, Runtime]) -> list[str]:
    """A warning for each instance that would be compiled for whichever chip QNN's simulator assumes."""
    return [
        f"{quoted(name)} is compiled for the simulator's default chip. Name yours with the option soc_model."
        for name, runtime in runtimes.items()
        if short_name(runtime.provider) == "qnn" and not compiled_for(runtime).chip
        if is_simulated(runtime)
    ]


def declined_warnings(plan: Plan, declined: Sequence[Declined], runtimes: Mapping[str, Runtime]) -> list[str]:
    """Declined nodes are not where the plan has them, so they are refused unless the device allows for them."""
    for device in dict.fromkeys(each.device for each in declined):
        own = [each for each in declined if each.device == device]
        planned = {node for subgraph in plan.all_subgraphs if subgraph.device == device for node in subgraph.nodes}
        if planned <= {each.node for each in own}:
            message = f"The export would not use {quoted(device)} at all. {fallback_messages(own)[0]}"
            raise RunError("provider-declined", message, "devices")
    if messages := fallback_messages([each for each in declined if runtimes[each.device].strict is not False]):
        advice = "Or set `strict: false` in its runtime, to export it so. Nothing was written."
        raise RunError("provider-declined", " ".join([*messages, advice]), "devices")
    return fallback_messages(declined)


def _check_one_instance_each(runtimes: Mapping[str, Runtime]) -> None:
    """Refuses two instances of one provider, since onnxruntime would run the nodes of both on the first."""
    by_provider: dict[str, list[str]] = {}
    for name, runtime in runtimes.items():
        if not runtime.is_cpu:
            by_provider.setdefault(short_name(runtime.provider), []).append(name)
    for provider, names in by_provider.items():
        if len(names) > 1:
            message = (
                f"{listed(names)} all run on {quoted(provider)}, and one session takes a provider only once. "
                "Partition for one of them, or ship the bundle and open a session for each piece, as examples/cpp does."
            )
            raise InputError("not-exportable", message, "bundle")


def _stand_in_warnings(bundle: Bundle, runtimes: Mapping[str, Runtime]) -> list[str]:
    """A warning for each device that names no provider, so that the CPU runs its nodes.

    Raises an error instead if such a device describes a real chip, which its user expects the export to use.
    """
    instances = [instance_named(bundle.plan, name) for name, runtime in runtimes.items() if runtime.is_cpu]
    names = {each.device for each in instances if each.device != "cpu"}
    devices = open_plan(bundle.folder).problem.devices.devices if names else []
    stand_ins = [device for device in devices if device.name in names and not device.is_called_cpu]
    for device in filter(_describes_a_chip, stand_ins):
        message = (
            f"{quoted(device.name)} describes a chip but names no provider, so the export would run its nodes on the "
            "CPU. In a devices file, give it a runtime, as in `{name: npu, preset: qnn-htp, runtime: {provider: qnn, "
            "options: {soc_model: 57}}}`, and partition again. If onnxruntime has no provider for the chip, give the "
            "bundle's pieces to the vendor's compiler. If the CPU is what you want, give the device `kind: cpu`."
        )
        raise InputError("no-provider", message, "bundle")
    return [
        f"{quoted(device.name)} names no provider, so the export runs its nodes on the CPU. To use an accelerator, "
        "set its runtime.provider, and partition again."
        for device in stand_ins
        if device is not devices[-1]
    ]


def _describes_a_chip(device: Device) -> bool:
    """A bundle doesn't record a device's preset, but each preset has conditions on its operators."""
    has_conditions = any(not isinstance(entry, str) for entry in device.ops)
    return has_conditions or device.narrows or device.is_answered


def _overlap_warnings(plan: Plan, runtimes: Mapping[str, Runtime]) -> list[str]:
    """A warning if the plan counts on overlap, which one session doesn't give."""
    on_cpu = [name for name, runtime in runtimes.items() if runtime.is_cpu]
    work_ms = sum(each.end_ms - each.start_ms for each in plan.subgraphs)
    if len(runtimes) < 2 or plan.objective.ms(plan.predicted) >= _NO_OVERLAP * work_ms:
        return []
    joined = f" {listed(on_cpu)} share its one CPU provider." if len(on_cpu) > 1 else ""
    return [f"The plan's time counts on instances that work at once, but a session runs one node at a time.{joined}"]
