"""Which nodes a device would get wrong, in the form that a devices file and a bundle store."""

from typing import Annotated, Literal

from pydantic import Field

from partita.basics.errors import quoted
from partita.basics.field_types import Count, NodeName, NotBoolean, Spec

FindingCause = Literal[
    "overflow",
    "underflow",
    "rounding",
    "flipped-comparison",
    "wrong-result",
    "random",
    "wide-integers",
    "decision",
    "cut",
]
AccuracyBasis = Literal["device", "emulated"]
Decibels = Annotated[float, NotBoolean]

_CLAUSES: dict[FindingCause, str] = {
    "overflow": "{} overflows the device's floats",
    "underflow": "{} is too small for the device's floats",
    "rounding": "{} loses too much to the device's rounding",
    "flipped-comparison": "the device's rounding flips the comparison that gives {}",
    "wrong-result": "the device computes {} wrongly",
    "random": "{} is random, and the device may give the same numbers in every run",
    "wide-integers": "{} is not known to fit the device's integers",
    "decision": "the rounding of {} decides a size, an index or a branch",
    "cut": "it isn't worth its cuts, beside the nodes kept off for {}",
}


class Finding(Spec):
    """Why a node stays off a device."""

    cause: FindingCause
    """What goes wrong."""
    tensor: NodeName
    """The tensor in which it goes wrong, which may be another node's."""
    basis: AccuracyBasis = "emulated"
    """It is "device" if only a run on the device showed it, so that planning elsewhere can't find it again."""

    @property
    def clause(self) -> str:
        return _CLAUSES[self.cause].format(quoted(self.tensor))


class Findings(Spec):
    """What the check of accuracy found for one device. It depends on the model's weights."""

    model_sha256: NodeName
    """The hash of the model that was checked."""
    basis: AccuracyBasis
    """Whether the pieces ran on the device itself, or on an emulation of it."""
    min_sqnr_db: Decibels
    """What each output had to reach."""
    rewrite: bool = False
    """Whether rewrites were allowed."""
    rescaled: bool = False
    """Whether the plan that was checked is of the rescaled model."""
    sizes_hash: NodeName = ""
    """A hash of the inputs' shapes and fixed values, in all variants."""
    samples: Count = 0
    """How many samples were given. It is 0 if the inputs were made up."""
    samples_hash: NodeName = ""
    """A hash of the samples that were given."""
    sqnr_db: dict[NodeName, Decibels] = Field({})
    """The worst that each output reached."""
    kept_off: dict[NodeName, Finding] = Field({})
    """The nodes that the device must not run, as the user's model names them."""
