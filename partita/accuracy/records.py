"""Records what a check of accuracy found in the plan and its devices, and decides how far saved findings hold."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from partita.asking.saved_answers import are_confirmed
from partita.basics.errors import printable
from partita.basics.quantities import counted
from partita.devices.findings import Finding, Findings
from partita.devices.spec import Device, DeviceList
from partita.devices.support import Support
from partita.modelgraph.model import Model
from partita.modelgraph.onnx_model.node_signatures import short_hash
from partita.planning.plan import EXACT_DB, Accuracy, PlanFigures
from partita.planning.variants.variant import Planned, PlannedModel


def empty_findings(models: Sequence[Model], min_sqnr_db: float, rewrite: bool, samples: Sequence[str]) -> Findings:
    """Findings that say what a request checks, and keep nothing off. It takes the variants and the samples' digests."""
    inputs = [
        [[graph.tensors[name].shape for name in graph.inputs], dict(graph.fixed_values), dict(graph.assumed_dimensions)]
        for graph in (model.graph for model in models)
    ]
    return Findings(
        model_sha256=models[0].digest,
        basis="emulated",
        min_sqnr_db=min_sqnr_db,
        rewrite=rewrite,
        sizes_hash=short_hash(inputs),
        samples=len(samples),
        samples_hash=short_hash(sorted(samples)) if samples else "",
    )


def starting_findings(device: Device, wanted: Findings) -> dict[str, Finding]:
    """The saved findings that the search starts from. `wanted` is the request's `empty_findings`.

    Where they are for another request, only those remain that the emulation could not find again.
    """
    if (saved := device.findings) is None:
        return {}
    if _difference(saved, wanted) is None:
        return dict(saved.kept_off)
    return {name: finding for name, finding in saved.kept_off.items() if finding.basis == "device"}


def starts_rescaled(given: DeviceList, wanted: Findings) -> bool:
    """Whether an earlier probe of this request chose the rescaled model, perhaps for what only the device showed."""
    return any(saved.rescaled and not _difference(saved, wanted) for saved in _saved_findings(given).values())


def was_probed(planned: Planned, given: DeviceList, wanted: Findings) -> bool:
    """Whether an earlier probe ran this very plan, for this request, on each narrowing device that it uses."""
    saved, used = _saved_findings(given), _narrowing_in_use(planned)
    return bool(used) and all(
        (findings := saved.get(device.name))
        and findings.basis == "device"
        and not _doubt(planned, device, findings, wanted)
        for device in used
    )


def with_accuracy(
    planned: Planned,
    given: DeviceList,
    wanted: Findings,
    sqnr_db: Mapping[str, float],
    *,
    rescaled: bool = False,
    on_device: Collection[str] = (),
    unconstrained: Planned | None = None,
    with_rewrite: Planned | None = None,
) -> Planned:
    """The plan with its `accuracy`, and with complete findings on each device that narrows.

    `given` are the request's devices, with any saved findings. `sqnr_db` is what was measured, with the pieces of the
    devices in `on_device` run by their providers. If an earlier probe ran this very plan, its figures stand instead.
    """
    saved, used = _saved_findings(given), _narrowing_in_use(planned)
    if not on_device and was_probed(planned, given, wanted):
        measured, real = saved[used[0].name], {device.name for device in used}
    else:
        # In this order of arguments, a NaN counts as the worst.
        bounded = {name: round(max(-EXACT_DB, min(db, EXACT_DB)), 2) for name, db in sqnr_db.items()}
        measured, real = wanted.model_copy(update={"sqnr_db": bounded}), set(on_device)
    is_real = bool(used) and all(device.name in real for device in used)

    def completed(device: Device) -> Device:
        if not device.narrows:
            return device
        kept_off = dict(sorted(device.findings.kept_off.items())) if device.findings else {}
        basis = "device" if device.name in real else "emulated"
        findings = measured.model_copy(update={"basis": basis, "rescaled": rescaled, "kept_off": kept_off})
        return device.model_copy(update={"findings": findings})

    devices = planned.devices.model_copy(update={"devices": list(map(completed, planned.devices.devices))})
    warnings = [
        warning
        for device in devices.devices
        if device.narrows and device.name in saved and device.name not in on_device
        for warning in _warnings(planned, device, saved[device.name], wanted)
    ]

    def recorded(number: int, variant: PlannedModel) -> PlannedModel:
        own = PlanFigures.of(variant.plan)
        free, mended = (
            PlanFigures.of(each.variants[number].plan) if each else None for each in (unconstrained, with_rewrite)
        )
        accuracy = Accuracy(
            basis="device" if is_real else "emulated",
            samples=measured.samples,
            min_sqnr_db=wanted.min_sqnr_db,
            sqnr_db=measured.sqnr_db,
            kept_off={each.name: count for each in devices.devices if (count := _count_kept_off(variant, each))},
            unconstrained=free if free and free.beats(own) else None,
            with_rewrite=mended if mended and mended.beats(own) else None,
        )
        plan = variant.plan.model_copy(update={"accuracy": accuracy})
        return replace(variant, plan=plan, problem=variant.problem.with_devices(devices)).with_warnings(warnings)

    return Planned(tuple(recorded(number, variant) for number, variant in enumerate(planned.variants)))


def _saved_findings(given: DeviceList) -> dict[str, Findings]:
    return {device.name: device.findings for device in given.devices if device.findings}


def _narrowing_in_use(planned: Planned) -> list[Device]:
    used = {each.device for variant in planned.variants for each in variant.plan.instances if each.nodes}
    return [device for device in planned.devices.devices if device.narrows and device.name in used]


def _difference(saved: Findings, wanted: Findings) -> str | None:
    """What the saved findings are for, if their nodes may not be the ones to keep off for this request."""
    if saved.model_sha256 != wanted.model_sha256:
        return "another model"
    if saved.sizes_hash != wanted.sizes_hash:
        return "other sizes"
    if saved.rewrite != wanted.rewrite:
        return f"a plan {'with' if saved.rewrite else 'without'} --rewrite"
    if saved.min_sqnr_db < wanted.min_sqnr_db:
        return f"a limit of only {saved.min_sqnr_db:g} dB"
    return None


def _doubt(planned: Planned, device: Device, saved: Findings, wanted: Findings) -> str | None:
    """What the saved findings are for, if that is not this request, or if the device ran another plan than this."""
    if (difference := _difference(saved, wanted)) or saved.basis == "emulated":
        return difference
    if wanted.samples and saved.samples_hash != wanted.samples_hash:
        return "other inputs"
    return None if are_confirmed(planned, device) else "other pieces or provider options"


def _warnings(planned: Planned, device: Device, saved: Findings, wanted: Findings) -> Iterator[str]:
    name = printable(device.name)
    doubt = _doubt(planned, device, saved, wanted)
    is_confirmed = saved.basis == "device" and not doubt
    if saved.rescaled and saved.samples and not (wanted.samples or is_confirmed or _difference(saved, wanted)):
        yield (
            f"The findings saved for {name} are for the model as rescaled on {counted(saved.samples, 'sample')}. "
            "Made-up inputs may need less rescaling, and leave the plan wrong on real ones. Give the same --samples."
        )
    elif doubt:
        shown = sum(finding.basis == "device" for finding in saved.kept_off.values())
        kept = f" It still keeps off the {counted(shown, 'node')} that only the device showed to be wrong."
        yield (
            f"The findings saved for {name} are for {doubt}, so this plan was checked only on an emulation."
            f"{kept * bool(shown)} Run partita probe again, with this model and these options."
        )
    elif saved.kept_off and saved.min_sqnr_db > wanted.min_sqnr_db:
        yield (
            f"The findings saved for {name} are for {saved.min_sqnr_db:g} dB, and may keep more nodes off it than "
            f"{wanted.min_sqnr_db:g} dB needs. Run partita probe again, with this limit."
        )


def _count_kept_off(variant: PlannedModel, device: Device) -> int:
    if not (device.findings and device.findings.kept_off):
        return 0
    refusals = map(Support(device).refusal, variant.problem.nodes)
    return sum(refusal.kind == "accuracy" for refusal in refusals if refusal)
