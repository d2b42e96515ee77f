"""A bound on the busiest instance's total time, from an integer program."""

import numpy as np

from partita.planning.bounds.loads import Loads, Net
from partita.planning.bounds.solver import IntegerProgram
from partita.planning.clock import Clock

# Times are scaled to about 1, where the solver's tolerances are 1e-6 at most.
_MARGIN = 1e-4
_COEFFICIENTS = 5000
_POOL_CUTS = 24
_SETTINGS = {
    "mip_heuristic_effort": 0.0,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_pscost_minreliable": 1,
    "mip_allow_restart": False,
}


def busiest_bound(loads: Loads, least_ms: float, most_ms: float, effort: float, clock: Clock) -> float:
    """A time from `least_ms`, which is proved already, up to `most_ms`, that some instance must reach.

    It is the assignment program of Tarnawski et al. (2020) on the dearest tensors and the slowest units, up to a few
    thousand coefficients. The other units are a pool of work that can be divided at will. The solver's bound holds
    wherever it stops.
    """
    devices = [device for device, count in enumerate(loads.counts) for _ in range(count)]
    units, nets = _dearest(loads, int(_COEFFICIENTS * max(1.0, effort) ** 0.25) // len(devices))
    program = IntegerProgram()
    period = program.variable(cost=1.0, least=least_ms / most_ms)
    busy: list[dict[int, float]] = [{period: -1.0} for _ in devices]
    filled: list[dict[int, float]] = [{} for _ in devices]
    active = [program.variable(is_integer=True) if loads.launch_ms[device] else None for device in devices]
    chosen: dict[int, dict[int, int]] = {}
    for rank, unit in enumerate(units):
        # Twins can be renumbered so that the n-th unit is on one of the first n.
        chosen[unit] = {
            instance: program.variable(is_integer=True)
            for instance, device in enumerate(devices)
            if loads.ms[unit, device] <= most_ms and instance - devices.index(device) <= rank
        }
        if not chosen[unit]:
            return most_ms
        program.require(dict.fromkeys(chosen[unit].values(), 1.0), least=1, most=1)
        for instance, choice in chosen[unit].items():
            busy[instance][choice] = loads.ms[unit, devices[instance]] / most_ms
            filled[instance][choice] = loads.weight_bytes[unit] / (loads.room[devices[instance]] + 0.5)
    pooled, pooled_weights = _add_pool(program, loads, devices, np.delete(np.arange(len(loads.ms)), units), most_ms)
    for instance, device in enumerate(devices):
        busy[instance][pooled[instance]] = 1.0
        for net in nets:
            if net.move_ms[device]:
                paid = _add_move(program, [chosen[unit].get(instance) for unit in net.units], net.is_on_host)
                busy[instance][paid] = min(2.0, net.move_ms[device] / most_ms)
        if (is_active := active[instance]) is not None:
            busy[instance][is_active] = min(2.0, loads.launch_ms[device] / most_ms)
            program.require(busy[instance] | {period: 0.0, is_active: busy[instance][is_active] - 1}, most=0)
        program.require(busy[instance], most=0)
        if loads.weight_bytes.sum() > loads.room[device]:
            program.require(filled[instance] | {pooled_weights[instance]: 1.0}, most=1)
    outcome = program.solve(effort, clock, **_SETTINGS)
    # Some plan takes `most_ms`, so a program with no solution is the solver's mistake, and proves nothing.
    return max(least_ms, (min(1.0, outcome.bound) - _MARGIN) * most_ms)


def _dearest(loads: Loads, size: int) -> tuple[list[int], list[Net]]:
    """Units, slowest first, and nets among them, worth about `size` coefficients an instance."""
    fastest = loads.ms.min(axis=1)
    items: list[tuple[float, tuple[int, ...], Net | None]] = [(net.move_ms.max(), net.units, net) for net in loads.nets]
    items += [(fastest[unit], (unit,), None) for unit in np.argsort(-fastest, kind="stable")[:size].tolist()]
    units: set[int] = set()
    nets = []
    for worth, needed, net in sorted(items, key=lambda item: -item[0]):
        added = 2 * len(set(needed) - units) + (4 * len(needed) if net else 0)
        if worth > 0 and added <= size:
            size -= added
            units.update(needed)
            nets += [net] if net else []
    return sorted(units, key=lambda unit: (-fastest[unit], unit)), nets


def _add_move(program: IntegerProgram, choices: list[int | None], is_on_host: bool) -> int:
    """A variable that is 1 if the instance must move the tensor. A choice is None where it is always 0."""
    paid, present = program.variable(), [choice for choice in choices if choice is not None]
    if is_on_host or len(present) < len(choices):
        for choice in present:
            program.require({paid: 1.0, choice: -1.0}, least=0)
    elif len(present) == 2:
        for one, other in (present, reversed(present)):
            program.require({paid: 1.0, one: -1.0, other: 1.0}, least=0)
    else:
        has_all = program.variable()
        for choice in present:
            program.require({has_all: 1.0, choice: -1.0}, most=0)
            program.require({paid: 1.0, has_all: 1.0, choice: -1.0}, least=0)
    return paid


def _add_pool(
    program: IntegerProgram, loads: Loads, devices: list[int], units: np.ndarray, scale_ms: float
) -> tuple[list[int], list[int]]:
    """Variables for each instance's time and share of its room that go to `units`.

    At any prices for time on each device and for room, they must pay what the units would where each is cheapest.
    The prices tried make some unit cost the same everywhere, or count only the devices that one may use.
    """
    times, weights = [program.variable() for _ in devices], [program.variable() for _ in devices]
    ms = loads.ms[units] / scale_ms
    shares = np.outer(loads.weight_bytes[units], 1 / (np.array(loads.room) + 0.5))
    is_allowed = np.isfinite(ms)
    ms[~is_allowed] = 0
    sizes = np.array(loads.room) + 0.5
    sizes = np.where(np.isfinite(sizes), sizes, 0) / (max(sizes[np.isfinite(sizes)], default=1))
    nothing = np.zeros(len(sizes))
    prices = [(allowed.astype(float), nothing) for allowed in np.unique(is_allowed, axis=0)[:_POOL_CUTS]]
    work = np.cumsum(ms.max(axis=1))
    for unit in (
        np.unique(np.searchsorted(work, work[-1] * (np.arange(_POOL_CUTS) + 0.5) / _POOL_CUTS)) if len(units) else ()
    ):
        speeds = np.where(ms[unit] > 0, 1 / np.maximum(ms[unit], 1e-30), 0)
        prices.append((speeds / (speeds.max() or 1), nothing))
        if share := (shares[unit] * sizes).max():
            prices.append(((sizes == 0) * 1.0, sizes * ms[unit, sizes == 0].min(initial=1.0) / share))
    for time_price, room_price in prices:
        time_price, room_price = (
            np.where(price > 1e-4, np.minimum(price, 1e4), 0) for price in (time_price, room_price)
        )
        terms = {times[instance]: time_price[device] for instance, device in enumerate(devices)}
        terms |= {weights[instance]: room_price[device] for instance, device in enumerate(devices)}
        program.require(
            terms, least=np.where(is_allowed, ms * time_price + shares * room_price, np.inf).min(axis=1).sum()
        )
    return times, weights
