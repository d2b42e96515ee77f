"""Device colours, from Okabe and Ito's palette for colour-blind readers. A name always stands beside a colour."""

from collections.abc import Sequence

from partita.planning.inputs.instances import Instance

_FALLBACK = "#e69f00"
_ACCELERATORS = ("#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#d55e00", "#f0e442")


def colours_of(instances: Sequence[Instance]) -> list[str]:
    """One for each instance. Where there are too few to go round, a device's instances share one."""
    enough = sum(not instance.is_fallback for instance in instances) <= len(_ACCELERATORS)
    return [
        _FALLBACK if each.is_fallback else _ACCELERATORS[(index if enough else each.device_index) % len(_ACCELERATORS)]
        for index, each in enumerate(instances)
    ]
