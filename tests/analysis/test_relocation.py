import random

import pytest

from partita.analysis.relocation import Relocator
from partita.bundles.opened_plan import open_plan
from partita.planning.simulation.simulator import simulate
from tests.support.command import partition
from tests.support.json_graphs import CPU, npu, random_graph


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_local_changes_add_up_to_the_simulators(tmp_path, seed):
    link = {"gb_per_s": 1e-5, "latency_ms": 0.1}
    devices = [npu("a", link=link), {"name": "gpu", "ops": ["b"], "link": link}, CPU]
    partition(random_graph(seed, 20, "abc"), devices, tmp_path / "bundle")
    opened, dice = open_plan(tmp_path / "bundle"), random.Random(seed)
    relocator = Relocator(opened.problem, opened.layout)
    for _ in range(20):
        nodes, target = dice.sample(range(20), dice.choice((1, 4))), dice.randrange(3)
        changes = relocator.time_changes(nodes, target)
        expected = [busy + changes.get(instance, 0) for instance, busy in enumerate(opened.timing.busy_ms)]
        for layout in relocator.layouts(dict.fromkeys(nodes, target)):
            assert simulate(opened.problem, layout).busy_ms == pytest.approx(expected)
