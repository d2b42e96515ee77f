"""What the functions take."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from partita.devices.cost_tables import CostTable

if TYPE_CHECKING:
    from onnx import ModelProto

AnyPath: TypeAlias = str | os.PathLike[str]
AnyModel: TypeAlias = "AnyPath | ModelProto | Mapping[str, Any]"
# mypy takes a list of devices for a list of objects once their fields' types differ.
AnyDevices: TypeAlias = AnyPath | Sequence[object] | Mapping[str, Any]
AnyInputs: TypeAlias = AnyPath | Mapping[str, Any]
AnyTable: TypeAlias = AnyPath | CostTable | Mapping[str, Any]
LONGEST_SECONDS = 3600
