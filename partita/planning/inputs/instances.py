"""Device instances, with the tables of times from which every pricer works."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from partita.devices.costs import DeviceCosts
from partita.devices.spec import Device, DeviceList, Link
from partita.planning.inputs.plan_options import PlanOptions


@dataclass(frozen=True, slots=True)
class Instance:
    """One copy of a device. A subgraph takes its launch, its nodes' times, and a move for each tensor that crosses."""

    name: str
    device: Device
    device_index: int
    """The device's position in the list. Instances that share it are identical, unless a pin names one of them."""
    is_fallback: bool
    min_subgraph_size: int
    link: Link | None
    """The connection to host memory, or None if the instance works in host memory."""
    launch_ms: float
    node_ms: Sequence[float]
    """The time of each node, whether or not the instance may run it."""
    move_ms: Sequence[float]
    """The time to move each tensor from host memory to the instance, or back."""
    core_share: float
    """The share of the host's cores that the instance takes while it runs."""
    wake_ms: float
    """How much later a subgraph starts if a thread must be woken for it."""

    @property
    def has_unpriced_cuts(self) -> bool:
        """Whether nothing says what its launches and transfers cost. A `launch_ms` of 0 says that they are free."""
        return self.device.launch_ms is None and not (self.launch_ms or self.link)

    def transfer_ms(self, size: int, tensors: int = 1) -> float:
        """The time to move some tensors, of `size` bytes in all, from host memory or back."""
        return self.link.transfer_ms(size, tensors) if self.link else 0.0


def instances_of(
    devices: DeviceList, costs: Sequence[DeviceCosts], options: PlanOptions, tensor_bytes: Sequence[int] = ()
) -> list[Instance]:
    """Every instance, in priority order. `tensor_bytes` has the sizes of the tensors that may be moved."""

    @cache
    def move_table(link: Link | None) -> list[float]:
        by_size = {size: link.transfer_ms(size) if link else 0.0 for size in set(tensor_bytes)}
        return [by_size[size] for size in tensor_bytes]

    last = len(devices.devices) - 1
    return [
        Instance(
            name=name,
            device=device,
            device_index=index,
            is_fallback=index == last,
            min_subgraph_size=device.min_subgraph_size or (1 if index == last else options["min_subgraph_size"]),
            link=cost.link,
            launch_ms=cost.launch_ms,
            node_ms=cost.node_ms,
            move_ms=move_table(cost.link),
            core_share=cost.core_share,
            wake_ms=cost.wake_ms,
        )
        for index, (device, cost) in enumerate(zip(devices.devices, costs, strict=True))
        for name in device.instance_names
    ]
