from tests.support.json_graphs import CPU, chain, npu, planned


def test_one_misspelt_cost_key_among_right_ones_is_reported(tmp_path):
    graph = chain("a", "a", cost_ms={"npu": 1, "cpu": 9})
    graph["nodes"][1]["cost_ms"] = {"npy": 5, "cpu": 9}
    [warning] = planned(tmp_path, graph, [npu("a"), CPU])["warnings"]
    assert '"n1"' in warning
    assert 'Did you mean "npu"?' in warning


def test_times_for_other_devices_are_fine_where_none_is_missed(tmp_path):
    graph = chain("a", "b", cost_ms={"npu": 1, "gpu": 1, "cpu": 9})
    graph["nodes"][1]["cost_ms"] = {"gpu": 5, "cpu": 9}
    assert planned(tmp_path, graph, [npu("a"), CPU])["warnings"] == []


def test_a_supported_node_that_the_model_lacks_is_reported(tmp_path):
    [warning] = planned(tmp_path, chain("a", "a"), [npu(nodes=["n0", "n_1"]), CPU])["warnings"]
    assert 'lists "n_1" under nodes' in warning
    assert 'Did you mean "n1"?' in warning


def test_an_operator_in_another_letter_case_is_reported(tmp_path):
    [warning] = planned(tmp_path, chain("conv", "relu"), [npu("conv", "Relu", "pool"), CPU])["warnings"]
    assert warning == 'npu lists "Relu", and the graph has "relu". Letter case counts.'
