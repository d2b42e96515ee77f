"""The provider options that each of a plan's instances gets."""

from collections.abc import Sequence

from partita.planning.plan import PlannedInstance
from partita.runtime.provider_options import portable_options
from partita.runtime.provider_spellings import gpu_option


def own_gpus(instances: Sequence[PlannedInstance]) -> dict[str, dict[str, str]]:
    """For each instance of a device with a count, the option that gives it a GPU of its own, unless any chooses one."""
    by_device: dict[str, list[PlannedInstance]] = {}
    for instance in instances:
        by_device.setdefault(instance.device, []).append(instance)
    gpus: dict[str, dict[str, str]] = {}
    for twins in by_device.values():
        options = {
            each.name: gpu_option(each.runtime.provider, each.runtime.options, number)
            for number, each in enumerate(twins)
        }
        if len(options) > 1 and all(options.values()):
            gpus |= options
    return gpus


def with_provider_options(instances: Sequence[PlannedInstance]) -> list[PlannedInstance]:
    """The instances, with the `provider_options` that follow from their runtimes."""
    gpus = own_gpus(instances)
    return [
        each.model_copy(update={"provider_options": portable_options(each.runtime) | gpus.get(each.name, {})})
        for each in instances
    ]
