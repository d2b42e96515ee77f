"""The types of the public functions' arguments."""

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
AnySamples: TypeAlias = AnyInputs | Sequence[AnyInputs]
AnyTable: TypeAlias = AnyPath | CostTable | Mapping[str, Any]
AnyForm: TypeAlias = AnyPath | Sequence[Any] | Mapping[str, Any] | CostTable | None
"""What an option may be given as, besides its parsed type: a flag's texts, a path, or NumPy's numbers in a dict."""
LONGEST_SECONDS = 3600
