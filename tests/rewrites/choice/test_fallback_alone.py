from tests.support.command import partition
from tests.support.onnx_models import model_from, npu, saved


def test_a_rewritten_plan_is_compared_with_the_users_own_model(tmp_path):
    model = saved(model_from("g (float[4096] x) => (float[4096] y) { y = HardSwish(x) }"), tmp_path)
    devices = npu("Mul", "HardSigmoid", gflops=1e4, memory_gb_per_s=1e4)
    plain, rewritten = (partition(model, devices, tmp_path / "out", *flags) for flags in ([], ["--rewrite"]))
    assert rewritten["rewrites"]
    assert rewritten["predicted"]["fallback_alone_ms"] == plain["predicted"]["latency_ms"]
