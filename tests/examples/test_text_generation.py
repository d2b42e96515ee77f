import runpy
from itertools import islice
from pathlib import Path

import onnxruntime
import pytest

import partita
from tests.support.decoders import cache_of, carrying_state, decoder, stages
from tests.support.onnx_models import saved

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "text_generation" / "generate.py"))


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_a_decoder_in_three_stages_generates_the_whole_models_tokens(tmp_path, objective):
    model, bundle = saved(decoder(), tmp_path), tmp_path / "bundle"
    options = {"objective": objective, "state": "auto", "assume": {"past_key_values": 1024, "length": 1}}
    plan = partita.partition(model, stages(model), partitioner="cost-based", out=bundle, **options)
    assert all(each.state_bytes > 2**19 and each.moved_bytes < 1000 for each in plan.instances)
    whole = carrying_state(onnxruntime.InferenceSession(model), plan, cache_of(plan, 0))
    with partita.Executor.open(bundle) as executor, executor.sequence() as sequence:
        got, want = (list(islice(EXAMPLE["generate"](run, plan.inputs, [1, 2]), 32)) for run in (sequence.run, whole))
    assert got == want
    assert len(set(got)) > 3
