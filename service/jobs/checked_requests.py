"""A checked partition request. It stays light: whoever needs its devices or cost tables reads them from the upload."""

from dataclasses import dataclass
from pathlib import Path

from partita.analysis.gates.gate_checks import GateResult, check_gates, has_gates
from partita.analysis.sweeps.grid import grid_of
from partita.analysis.sweeps.sweep_options import Axes
from partita.api.client.upload_names import MODEL_FILE
from partita.api.options import Options
from partita.api.plan_id import request_id, request_key
from partita.api.request import PartitionRequest, cost_layers
from partita.basics.errors import InputError
from partita.basics.options.declaration import default_options
from partita.bundles.bundle import read_plan
from partita.devices.devices_file import devices_from
from partita.devices.spec import DeviceList
from partita.runtime.provider_options import TrustedOptions, options_for
from partita.service.jobs.request_fields import Fields
from partita.service.jobs.upload import MODEL_FOLDER, Upload


@dataclass(frozen=True, slots=True)
class RequestLimits:
    max_nodes: int
    max_instances: int
    max_effort: float
    provider_option: tuple[str, ...]
    memory_bytes: int


@dataclass(frozen=True, slots=True)
class CheckedRequest:
    upload: Upload
    folder: Path
    """The folder that holds the upload's files."""
    key: str
    """What the store finds its plan by. It is equal for requests that give the same plan."""
    stored_model: str | None
    """The digest that the request gave in place of a file."""
    model_folder: Path
    model_name: str
    has_gates: bool
    limits: RequestLimits
    vary: Axes
    """The values that a sweep tries. It is empty for any other request."""

    def request(self) -> PartitionRequest:
        """Parses the upload again. That can take a while, so call it in a worker."""
        fields = Fields(self.upload, self.folder)
        devices = fields.devices()
        return PartitionRequest(
            model=self.model_folder / MODEL_FILE if fields.graph is None else fields.graph,
            devices=devices,
            options=fields.options(),
            trusted=False,
            max_nodes=self.limits.max_nodes,
            memory_bytes=self.limits.memory_bytes,
            provider_options=_trusted(devices, self.limits),
        )


def prepare_to_check() -> None:
    """A reading worker's first call, so that no request waits for the hash of Partita's sources."""
    request_id("", devices_from([{"name": "cpu", "ops": "*"}]), default_options(Options))


def check_request(upload: Upload, folder: Path, limits: RequestLimits) -> CheckedRequest:
    """Refuses all that can be refused without reading the model."""
    fields = Fields(upload, folder)
    stored = fields.stored_model()
    options = fields.options()
    devices = fields.devices()
    vary, costs = fields.vary(), cost_layers(options)
    _check_limits(grid_of(vary, devices, costs).most_devices() if vary else devices, options, limits)
    is_gated = has_gates(fields.gates())
    request = request_id(stored or fields.sent_model(), devices, options)
    key = request_key(request, devices, _trusted(devices, limits))
    return CheckedRequest(upload, folder, key, stored, folder / MODEL_FOLDER, upload.model_name, is_gated, limits, vary)


def gate_results(checked: CheckedRequest, bundle: Path) -> list[GateResult]:
    fields = Fields(checked.upload, checked.folder)
    return check_gates(read_plan(bundle), fields.gates())


def _trusted(devices: DeviceList, limits: RequestLimits) -> TrustedOptions:
    names = {name for device in devices.devices for name in (device.name, *device.instance_names)}
    return TrustedOptions.parse(options_for(names, limits.provider_option), names)


def _check_limits(devices: DeviceList, options: Options, limits: RequestLimits) -> None:
    instances = sum(device.count for device in devices.devices)
    if instances > limits.max_instances:
        message = f"The devices have {instances:,} instances, and this server takes {limits.max_instances:,}."
        raise InputError("too-many-instances", f"{message} Lower a count, or raise --max-instances.", "devices")
    if options["effort"] > limits.max_effort:
        message = f"The effort is {options['effort']:g}, and this server allows {limits.max_effort:g}."
        raise InputError("too-much-effort", f"{message} Lower it, or raise --max-effort.", "effort")
