"""The strategy that a sweep plans each point with: the user's own, helped by the plans of the points before it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from partita.analysis.relocation import on_devices
from partita.analysis.sweeps.grid import Point
from partita.basics.errors import InputError, NoPlanError
from partita.devices.spec import DeviceList
from partita.planning.contract import ModelPartitioner
from partita.planning.layout import Layout
from partita.planning.limits.violations import is_supported, violations
from partita.planning.placement import Placement
from partita.planning.placement_check import PlacementError
from partita.planning.planner import solve
from partita.planning.problem import Problem
from partita.planning.simulation.simulator import simulate

_ROUNDING = 1e-12
_GraphKey: TypeAlias = tuple[frozenset[str], tuple[tuple[str, tuple[str, ...]], ...]]


class KnownLayout(NamedTuple):
    layout: Layout
    devices: DeviceList
    origin: Point
    """The point at which the strategy found the layout."""


KnownLayouts: TypeAlias = Mapping[_GraphKey, KnownLayout]
"""The layouts that were found at one point, by graph. A point has several graphs where rewrites are tried."""


class NeighbourStart(ModelPartitioner):
    """A warm start: `strategy` begins from the layouts of neighbouring points, and so searches less.

    Of its result and the weaker neighbours' layouts, the fastest on this point's devices is returned. A layout takes
    no longer on more hardware, so the objective's time can only fall along each axis. That costs one simulation for
    each axis.
    """

    def __init__(
        self, strategy: ModelPartitioner, point: Point, weaker: Sequence[KnownLayouts], similar: Sequence[KnownLayouts]
    ) -> None:
        self.name = strategy.name  # type: ignore[misc]
        self.moves_state = strategy.moves_state
        self._strategy, self._point, self._weaker, self._similar = strategy, point, weaker, similar
        self.found: dict[_GraphKey, KnownLayout] = {}

    def place(self, problem: Problem) -> Placement:
        key, devices = _key(problem), problem.devices
        weaker, similar = (list(_carried_over(each, key, devices)) for each in (self._weaker, self._similar))
        valid = [each for each in weaker if _is_valid(problem, each.layout)]
        started = problem.starting_from(each.layout for each in (*weaker, *similar))
        try:
            own = solve(started, self._strategy, with_remedies=False).fitted.layout
            valid.insert(0, KnownLayout(own, devices, self._point))
        except PlacementError as error:
            # It names the strategy already.
            raise InputError(error.code, error.message, error.field) from None
        except NoPlanError:
            if not valid:
                raise
        times = [simulate(problem, each.layout).of(problem.objective) for each in valid]
        self.found[key] = next(
            each for each, ms in zip(valid, times, strict=True) if ms <= min(times) * (1 + _ROUNDING)
        )
        return problem.placement_of(self.found[key].layout)

    def origin(self, problem: Problem) -> Point:
        """The point at which the plan of `problem` was found. Variants share the one of their joint problem."""
        return (self.found.get(_key(problem)) or next(iter(self.found.values()))).origin


def _key(problem: Problem) -> _GraphKey:
    return problem.moving, tuple((node.name, node.inputs) for node in problem.nodes)


def _carried_over(points: Sequence[KnownLayouts], key: _GraphKey, devices: DeviceList) -> Iterator[KnownLayout]:
    """The layouts that these points have for this graph, moved onto these devices."""
    for known in (point[key] for point in points if key in point):
        yield KnownLayout(on_devices(known.layout, known.devices, devices), devices, known.origin)


def _is_valid(problem: Problem, layout: Layout) -> bool:
    return is_supported(problem, layout) and not violations(problem, layout)
