"""Writes providers' answers into a devices file, and warns where a plan rests on doubtful or outdated answers."""

from collections.abc import Iterator

import yaml

from partita.asking.fingerprints import fingerprint
from partita.basics.errors import listed, printable
from partita.basics.quantities import counted
from partita.devices.answers import Answers
from partita.devices.spec import Device, DeviceList
from partita.devices.support import NOT_ASKED, Support
from partita.planning.ports import pieces_of
from partita.planning.variants.variant import Planned, PlannedModel
from partita.runtime.provider_options import harmless_options
from partita.runtime.runtime_settings import short_name

_HEADER = "# The answers and findings were written by `partita probe`. Planning with this file loads no provider.\n"


class _Dumper(yaml.SafeDumper):
    """Quotes text that doesn't start with a letter. PyYAML would leave 1e3 bare, which YAML 1.2 reads as a number."""


_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, None if text[:1].isalpha() else '"'),
)


def with_saved_answers(devices: DeviceList) -> list[dict[str, object]]:
    """The devices as a file lists them, with their answers in place of `ask_provider`."""
    return [
        device.model_dump(mode="json", exclude_defaults=True, exclude={"ask_provider"}) for device in devices.devices
    ]


def devices_yaml(devices: list[dict[str, object]]) -> bytes:
    return (_HEADER + yaml.dump({"devices": devices}, Dumper=_Dumper, sort_keys=False, width=2**16)).encode()


def answer_warnings(planned: PlannedModel) -> Iterator[str]:
    """Warns of answers that are probably not the device's, and of saved answers that don't cover this plan."""
    fallback = planned.problem.devices.devices[-1]
    for device in planned.problem.devices.devices:
        if (answers := device.answers) is None:
            continue
        if answers.refused and not answers.accepted and not any(answers.refused.values()):
            yield (
                f"The provider of {printable(device.name)} took no node and gave no reason, as one does that can't "
                "reach its hardware. Check its driver and its runtime.options."
            )
        if answers.provider == "cpu" and not device.is_called_cpu and device is not fallback:
            yield (
                f"The answers for {printable(device.name)} are those of the CPU, which takes nearly every node. "
                "Name the device's own provider under runtime.provider."
            )
        if not device.ask_provider:
            yield from _saved_answer_warnings(planned, device, answers)


def are_confirmed(planned: Planned, device: Device) -> bool:
    """Whether the device's pieces are exactly those that were tested when its answers were saved."""
    answers = device.answers
    if answers is None or any(_difference(variant, device, answers) for variant in planned.variants):
        return False
    return set(answers.pieces) == {each for variant in planned.variants for each in _fingerprints(variant, device)}


def _saved_answer_warnings(planned: PlannedModel, device: Device, answers: Answers) -> Iterator[str]:
    problem, name = planned.problem, printable(device.name)
    support = Support(device)
    if new := [n.op for n in problem.nodes if (refusal := support.refusal(n)) and refusal.message == NOT_ASKED]:
        yield (
            f"The provider of {name} was not asked about {counted(len(new), 'node')} ({listed(sorted(set(new)))}), "
            "which count as unsupported. Run partita probe again, with this model and these options."
        )
    if difference := _difference(planned, device, answers):
        yield (
            f"The pieces on {name} were not confirmed to load: its answers are for {difference}. "
            "Run partita probe again, with this model and these options."
        )


def _difference(planned: PlannedModel, device: Device, answers: Answers) -> str | None:
    """What the answers are for, if they don't cover this plan."""
    runtime = device.runtime.of_instance(0)
    # Other options in the answers came from --provider-option, which planning from a file needn't repeat.
    keys = {*harmless_options(answers.provider), *runtime.options}
    is_changed = any(runtime.options.get(key) != answers.options.get(key) for key in keys)
    if is_changed or short_name(runtime.provider) != short_name(answers.provider):
        return "another provider or other provider options"
    if answers.model_sha256 != planned.model.digest:
        return "another model"
    return None if _fingerprints(planned, device).issubset(answers.pieces) else "a plan with other cuts"


def _fingerprints(planned: PlannedModel, device: Device) -> set[str]:
    problem, layout = planned.problem, planned.solution.layout
    return {
        fingerprint(piece, (problem.nodes[node] for node in nodes))
        for piece, (instance, nodes) in zip(pieces_of(problem, layout, planned.plan), layout, strict=True)
        if problem.instances[instance].device.name == device.name
    }
