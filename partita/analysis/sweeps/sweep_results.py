"""What a sweep gives: the JSON of the command and the server, and its page's data."""

from typing import Literal, TypeAlias

from partita.basics.records import Record
from partita.planning.objective import Objective
from partita.planning.plan import Basis

Settings: TypeAlias = dict[str, int | float]


class VariedField(Record):
    name: str
    """DEVICE.FIELD, or dim.NAME."""
    values: list[int | float]
    """The values, in the order given. Sizes are in bytes."""
    weaker: Literal["lower", "higher"] | None
    """Which values mean less hardware. Null for what is not more or less of it, such as a dimension."""


class SweepRow(Record):
    settings: Settings
    """The value of each varied field."""
    latency_ms: float | None = None
    """The predicted latency. Each figure is null where there is no plan, and is the sum over any variants."""
    period_ms: float | None = None
    meets: bool = False
    """Whether there is a plan, and it passes every gate."""
    failed_gates: list[str] = []
    subgraphs: int | None = None
    fallback_nodes: int | None = None
    instances_used: int | None = None
    """The instances that got nodes, the fallback's included."""
    planned_at: Settings | None = None
    """Set where the partitioner did better on weaker hardware: the figures are those of that plan, priced here."""
    error: str | None = None
    """Why there is no plan."""


class Sweep(Record):
    partitioner: str
    objective: Objective
    varied: list[VariedField]
    has_gates: bool = False
    max_latency_ms: float | None = None
    max_period_ms: float | None = None
    basis: Basis | None = None
    """The weakest source of any row's times."""
    rows: list[SweepRow]
    """A row for each combination, in the order given: the last field changes fastest."""
    least: list[Settings]
    """The settings of each row that meets the gates while no row with less hardware does."""
    warnings: list[str] = []

    def ms(self, row: SweepRow) -> float | None:
        """The row's time that the objective makes small."""
        return self.objective.ms(row)
