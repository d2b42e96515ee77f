import runpy
import shlex
import sys
from itertools import islice
from types import SimpleNamespace

import onnxruntime
import pytest

import partita
from partita.feeds.original_form import original_form
from tests.support import command
from tests.support.causal_decoders import causal_decoder
from tests.support.decoders import cache_of, carrying_state, decoder, stages
from tests.support.doc_pages import ROOT, block
from tests.support.onnx_models import saved

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "text_generation" / "generate.py"))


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


class Letters:
    """Stands in for the tokenizer: a token for each of a prompt's first letters, and new tokens as their numbers."""

    def compile(self):
        return self

    def encode(self, text):
        return SimpleNamespace(ids=[ord(letter) % 32 for letter in text[:20]])

    def decode_stream(self, prompt, skip_special_tokens):
        return SimpleNamespace(step=" #{}".format)


def test_the_guide_takes_an_export_to_its_tokens_on_a_static_device(tmp_path, monkeypatch, capsys):
    # In place of the guide's first step, which needs torch.
    (tmp_path / "smollm").mkdir()
    model = saved(causal_decoder(positions="sinusoid"), tmp_path / "smollm", "model.onnx")
    (tmp_path / "smollm" / "tokenizer.json").touch()
    tokenizers = SimpleNamespace(Tokenizer=SimpleNamespace(from_str=lambda text: Letters()))
    monkeypatch.setitem(sys.modules, "tokenizers", tokenizers)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for program, *words in map(shlex.split, block("docs/decoders.md", "sh", "--cache").splitlines()):
        if program == "partita":
            outcome = command.partita(*words)
            assert outcome.status == 0, outcome.out + outcome.err
        else:
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
    plan = original_form(partita.load_plan("bundle"))
    assert [each.device for each in plan.subgraphs] == ["npu"]
    prompt, *tokens = capsys.readouterr().out.split(" #")
    whole = carrying_state(onnxruntime.InferenceSession(model), plan, cache_of(plan, 0))
    wanted = list(islice(EXAMPLE["generate"](whole, plan.inputs, Letters().encode(prompt).ids), 32))
    assert list(map(int, tokens)) == wanted
    assert len(set(wanted)) > 3
