import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.json_graphs import CPU, chain, graph_of, node, npu, planned, random_graph


def peaks(plan):
    return {instance["name"]: instance["peak_bytes"] for instance in plan["instances"]}


def test_a_chain_holds_its_weights_its_input_and_two_tensors(tmp_path):
    graph = chain(*"aaaaaa", weight_bytes=1000)
    graph["tensors"] = {name: {"bytes": 10} for name in ["x", *(f"n{at}" for at in range(6))]}
    assert peaks(planned(tmp_path, graph, [CPU])) == {"cpu": 6030}


def test_a_tensor_stays_with_its_maker_while_a_slow_reader_may_still_need_it(tmp_path):
    graph = graph_of(
        node("big", "a", "x"),
        node("slow", "c", "big"),
        node("quick", "b", "big"),
        node("next", "a", "quick"),
        sizes={"big": 100, "next": 50},
    )
    others = [{"name": "dsp", "ops": ["c"]}, CPU]
    assert peaks(planned(tmp_path, graph, [npu("a"), *others]))["npu"] == 150
    assert peaks(planned(tmp_path, graph, [npu("a", link={"gb_per_s": 1}), *others]))["npu"] == 100


def highest_in_a_random_run(graph, plan, dice):
    """Runs `in_flight` requests a node at a time, with the instances in a random order, and counts live bytes."""
    nodes = {each["name"]: each for each in graph["nodes"]}
    subgraphs, requests = plan["subgraphs"], range(plan["in_flight"])
    home = {name: at for at, subgraph in enumerate(subgraphs) for name in subgraph["nodes"]}
    readers = {name: {home[n] for n in nodes if name in nodes[n]["inputs"]} for name in graph["tensors"]}
    ended, ran, running, highest = set(), set(), {}, dict.fromkeys(peaks(plan), 0)

    def may_start(request, at):
        needs = {home[name] for name in subgraphs[at]["input_names"] if name in home}
        needs |= {other for other in range(at) if subgraphs[other]["device"] == subgraphs[at]["device"]}
        return (request, at) not in ended and all((request, other) in ended for other in needs)

    def is_live(request, name, device, current):
        if name not in home or subgraphs[home[name]]["device"] != device:
            return running[device][0] == request and running[device][1] in readers[name]
        waiting = {at for at in readers[name] if (request, at) not in ended}
        if waiting == {home[name]} == readers[name]:
            waiting = [n for n in nodes if name in nodes[n]["inputs"] and (request, n) not in ran]
        return (request, name) == current or ((request, name) in ran and (name in graph["outputs"] or bool(waiting)))

    while len(ended) < len(requests) * len(subgraphs):
        device = dice.choice(list(highest))
        ready = [
            (r, at) for r in requests for at, s in enumerate(subgraphs) if s["device"] == device and may_start(r, at)
        ]
        if device not in running and not ready:
            continue
        request, at = running.setdefault(device, dice.choice(ready))
        left = [name for name in subgraphs[at]["nodes"] if (request, name) not in ran]
        if not left:
            ended.add(running.pop(device))
            continue
        current = (request, left[0])
        live = [
            t["bytes"] for r in requests for name, t in graph["tensors"].items() if is_live(r, name, device, current)
        ]
        highest[device] = max(highest[device], sum(live))
        ran.add(current)
    return highest


@pytest.mark.slow
@settings(max_examples=40)
@given(seed=st.integers(0, 10**6), objective=st.sampled_from(["latency", "throughput"]))
def test_the_peak_holds_in_any_order_of_execution(tmp_path, seed, objective):
    graph = random_graph(seed, 14, "abc")
    plan = planned(tmp_path, graph, [npu("a"), {"name": "dsp", "ops": ["b"]}, CPU], "--objective", objective)
    dice = random.Random(seed)
    for _ in range(4):
        highest = highest_in_a_random_run(graph, plan, dice)
        for instance in plan["instances"]:
            assert instance["weight_bytes"] + highest[instance["name"]] <= instance["peak_bytes"]
