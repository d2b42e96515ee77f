import json

import pytest

from partita.execution.profiler.attribution import attribute
from partita.execution.profiler.kernel_tracer import calibrated
from partita.execution.profiler.kernels import Kernel, median_run
from partita.execution.profiler.profile_file import read_runs
from partita.modelgraph.graph import Graph, Node, Tensor

IMAGE = Tensor("any", "float32", (1, 4), (1, 4))


def chain(*steps):
    """Nodes in a row, from (name, operator, relative weight). Node n makes the tensor n_out."""
    nodes, last = [], "x"
    for name, op, weight in steps:
        nodes.append(Node(name, op, (last,), (f"{name}_out",), operands=(IMAGE,), results=(IMAGE,), flops=1e9 * weight))
        last = f"{name}_out"
    tensors = {name: Tensor(name) for name in ["x", *(node.outputs[0] for node in nodes)]}
    return Graph(tuple(nodes), tensors, ("x",), (last,), [], [], True)


def kernel(name, op, ms, provider="CPU", **tensors):
    return Kernel(name, op, provider, ms, **tensors)


CNN = chain(("conv", "Conv", 8), ("norm", "BatchNormalization", 1), ("relu", "Relu", 1), ("erf", "Erf", 1))
GELU = chain(("mat", "MatMul", 9), ("div", "Div", 1), ("erf", "Erf", 2), ("mul", "Mul", 1), ("out", "MatMul", 9))


@pytest.mark.parametrize(
    "fused",
    [
        [kernel("conv", "FusedConv", 10)],
        [kernel("relu_out_nchwc", "Conv", 10)],
        [kernel("ReorderInput", "ReorderInput", 3), kernel("relu_out_nchwc", "Conv", 7)],
        [kernel("anything", "FusedConv", 10, outputs=("relu_out",))],
        [
            kernel("ReorderInput", "ReorderInput", 3, inputs=("x",), outputs=("blocked",)),
            kernel("relu_out_nchwc", "Conv", 7, inputs=("blocked",)),
        ],
    ],
)
def test_fused_nodes_share_their_kernels_time(fused):
    assert attribute(CNN, [*fused, kernel("erf", "Erf", 5)]).node_ms == pytest.approx([8, 1, 1, 5])


@pytest.mark.parametrize(
    "gelu",
    [
        kernel("mul/GeluFusion/", "Gelu", 4),
        kernel("Gelu_token_3", "Gelu", 4, outputs=("mul_out",)),
        kernel("?", "G", 4),
    ],
)
def test_a_fusion_with_a_new_name_finds_its_nodes(gelu):
    kernels = [kernel("mat", "MatMul", 20), gelu, kernel("out", "MatMul", 30)]
    assert attribute(GELU, kernels).node_ms == pytest.approx([20, 1, 2, 1, 30])


def test_a_node_that_was_optimized_away_is_free():
    graph = chain(("a", "Abs", 1), ("skip", "Identity", 1), ("b", "Neg", 1))
    assert attribute(graph, [kernel("a", "Abs", 2), kernel("b", "Neg", 3)]).node_ms == [2, 0, 3]


def test_a_compiled_partition_covers_the_nodes_that_no_other_kernel_ran():
    found = attribute(CNN, [kernel("NPU_123_0", "123_0", 20, "NPU"), kernel("erf", "Erf", 5)])
    assert found.node_ms == pytest.approx([16, 2, 2, 5])
    assert found.providers == ["NPU", "NPU", "NPU", "CPU"]


def test_calibration_takes_the_profilers_overhead_off_each_kernel_alike():
    true_ms = [0.001, 0.1, 1.0]
    times = [each.ms for each in calibrated([kernel("k", "K", ms + 0.005) for ms in true_ms], sum(true_ms))]
    assert times == pytest.approx(true_ms, abs=0.0015)
    assert sum(times) == pytest.approx(sum(true_ms))


@pytest.mark.parametrize("profiled", [[0, 0], [1, 3], [100, 300]])
def test_calibrated_times_are_positive_and_add_up(profiled):
    times = [each.ms for each in calibrated([kernel("k", "K", ms) for ms in profiled], 8)]
    assert min(times) > 0
    assert sum(times) == pytest.approx(8)


def test_a_kernels_time_is_its_median_with_its_body_counted_once():
    def event(name, op, start, micros):
        return {"cat": "Node", "name": f"{name}_kernel_time", "ts": start, "dur": micros, "args": {"op_name": op}}

    events = []
    for run, micros in enumerate([9000, 1000, 2000, 7000]):
        start = 10_000 * run
        events += [event("inner", "Add", start + 1, 500), event("loop", "Loop", start, micros)]
        events.append(event("after", "Abs", start + micros, 100))
    kernels = median_run(read_runs(json.dumps(events).encode())[1:])
    assert [(each.name, each.ms) for each in kernels] == [("loop", 2), ("after", 0.1)]
