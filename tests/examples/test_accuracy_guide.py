"""The commands of the guide to accuracy work as typed, on a small model that overflows as flan-t5's encoder does."""

import shlex

import numpy as np
import pytest

from partita import load_plan
from tests.support.command import partita
from tests.support.doc_pages import block, blocks
from tests.support.onnx_models import floats, model_from, saved
from tests.support.providers import require

GUIDE = "docs/accuracy.md"


def export_and_save_samples(folder):
    """In place of the guide's first step, which needs torch."""
    text = """g (int64[batch_size, encoder_sequence_length] input_ids)
        => (float[batch_size, encoder_sequence_length, 16] last_hidden_state) {
        rows = Gather(table, input_ids) hidden = MatMul(rows, up)
        squares = Pow(hidden, two) mean = ReduceMean(squares, last) variance = Add(mean, epsilon) rms = Sqrt(variance)
        normed = Div(hidden, rms) last_hidden_state = MatMul(normed, down)
    }"""
    weights = {"table": floats(64, 16), "up": 200 * floats(16, 16), "down": floats(16, 16, seed=1)}
    model = model_from(text, two=np.float32(2), last=np.array([-1]), epsilon=np.float32(1e-6), **weights)
    for name in ("t5", "samples", "unseen"):
        (folder / name).mkdir()
    saved(model, folder / "t5", "encoder_model.onnx")
    for name, first in ("samples", 0), ("unseen", 32):
        np.savez(folder / name / "0.npz", input_ids=first + np.arange(32)[None])


@pytest.mark.slow
@pytest.mark.parametrize("basis", ["device", "emulated"])
def test_the_guide(basis, tmp_path, monkeypatch):
    devices = block(GUIDE, "yaml", "ask_provider")
    lines = [line for kind, text in blocks(GUIDE) if kind == "sh" for line in text.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("partita ")]
    if basis == "device":
        require("qnn")
    else:
        devices = devices.replace("ask_provider: true", "preset: qnn-htp")
        commands = [words for words in commands if words[0] != "verify"]
    monkeypatch.chdir(tmp_path)
    export_and_save_samples(tmp_path)
    (tmp_path / "qnn.yaml").write_text(devices)
    outcomes = {}
    for words in commands:
        outcome = outcomes[words[0]] = partita(*words)
        assert outcome.status == 0, outcome.out + outcome.err
    assert all(word in outcomes["explain"].out for word in ("overflow", "--rewrite"))
    slow, rescaled = load_plan("slow"), load_plan("bundle")
    assert "cpu" in [each.device for each in slow.subgraphs]
    assert [each.device for each in rescaled.subgraphs] == ["npu"]
    for plan in slow, rescaled:
        assert (plan.accuracy.basis, plan.accuracy.samples) == (basis, 1)
        assert plan.accuracy.sqnr_db["last_hidden_state"] >= 30
