"""partita partition MODEL --devices FILE --partitioner min_cut.py:MinCut --out DIR"""

import networkx as nx

from partita import ModelPartitioner, Placement, Problem


class MinCut(ModelPartitioner):
    """Weighs compute against transfers between one accelerator and the host, by a minimum cut (Stone, 1977)."""

    name = "min-cut"

    def place(self, problem: Problem) -> Placement:
        fast, *_, host = problem.instance_names
        writers = {tensor: node.name for node in problem.nodes for tensor in node.outputs}
        costs = []  # (a, b, ms) is paid if a runs on the accelerator and b on the host. 0 and 1 are those two.
        for node in problem.nodes:
            ms = {instance: problem.time_ms(node, instance) for instance in problem.candidates(node)}
            costs += [(0, node.name, ms.get(host, 1e12)), (node.name, 1, ms.get(fast, 1e12))]
            costs += [(node.name, 1, problem.move_ms(out, fast)) for out in node.outputs if out in problem.outputs]
            for tensor in node.inputs:
                source, move_ms = writers.get(tensor, 1), problem.move_ms(tensor, fast)
                costs += [(source, node.name, move_ms), (node.name, source, move_ms)]
        flow = nx.DiGraph()
        for a, b, ms in costs:
            flow.add_edge(a, b, capacity=round(1e9 * ms) + flow.get_edge_data(a, b, {}).get("capacity", 0))
        offloaded = nx.minimum_cut(flow, 0, 1)[1][0]
        return Placement({node.name: fast if node.name in offloaded else host for node in problem.nodes})
