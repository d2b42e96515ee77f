"""Edits the form's devices as advice or a row of a sweep says. A browser has no YAML parser to do that with."""

from pathlib import Path

import yaml

from partita.analysis.advice.support_gaps import changed_devices, instruction
from partita.analysis.results import DeviceChange
from partita.analysis.sweeps.grid import grid_of
from partita.api.request import cost_layers
from partita.basics.errors import InputError, did_you_mean, quoted
from partita.basics.text_files import parse_json
from partita.basics.validation import validated
from partita.devices.spec import DeviceList
from partita.service.jobs.request_fields import Fields
from partita.service.jobs.upload import Upload


def edited_devices(upload: Upload, folder: Path, change: str | None) -> str:
    """The upload's devices as YAML, edited by `change`, a `DeviceChange` in JSON, or else by the upload's `vary`."""
    fields = Fields(upload, folder)
    devices = fields.devices()
    if change:
        edited = _changed(devices, validated(DeviceChange, parse_json(change, "change"), "change", "The change"))
    else:
        edited = grid_of(fields.vary(), devices, cost_layers(fields.options())).most_devices()
    # A changed link is still a plain dict, which dumps as it should.
    plain = edited.model_dump(mode="json", exclude_defaults=True, warnings=False)
    return yaml.safe_dump(plain, default_flow_style=None, sort_keys=False, allow_unicode=True)


def _changed(devices: DeviceList, change: DeviceChange) -> DeviceList:
    by_name = {device.name: device for device in devices.devices}
    if change.device not in by_name:
        hint = did_you_mean(change.device, by_name) or " Put this plan's devices in the form."
        raise InputError("bad-devices", f"The form has no device {quoted(change.device)}.{hint}", "devices")
    if by_name[change.device].is_answered and change.add_ops:
        message = f"The provider decides what {quoted(change.device)} takes. {instruction(change, is_answered=True)}"
        raise InputError("bad-devices", message, "devices")
    return changed_devices(devices, change)
