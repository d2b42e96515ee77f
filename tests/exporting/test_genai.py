"""`partita export --format genai` writes a decoder's pipeline, which stock onnxruntime-genai runs as the original."""

import json

import numpy as np
import onnx
import pytest

import partita
from partita.exporting.genai import check, pipeline
from partita.runtime.providers import find_provider
from tests.support.bundles import contents, layers
from tests.support.causal_decoders import HEAD_SIZE, LAYERS, causal_decoder, decoder_steps, grouped_decoder
from tests.support.command import partita as command
from tests.support.exported import planned
from tests.support.genai_apps import CONFIG, model_dir, stock_logits
from tests.support.onnx_models import CPU, npu
from tests.support.providers import QNN, WEBGPU, require

# The cuts lie between each Concat and its readers, so a piece reads the new cache of another.
CUT = [{"name": "npu", "kind": "cpu", "ops": ["MatMul", "Transpose", "Softmax"]}, CPU]
# A prompt of two chunks and a padded one, tokens, and a second prompt.
COUNTS = (11, 1, 1, 5, 2)
GROWING, FIXED = {"state": "auto"}, {"cache": sum(COUNTS), "prompt_chunk": 4}


@pytest.fixture
def without_genai(monkeypatch):
    monkeypatch.setattr(check, "find_spec", lambda name: None)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    model, folder = causal_decoder(), tmp_path_factory.mktemp("decoder")
    model.graph.node[0].metadata_props.add(key="stack_trace", value=str(folder))
    return planned(folder, model, [CPU], **GROWING)


def exported(bundle, folder, source=None, **options):
    return partita.export(bundle, folder / "app", format="genai", model_dir=source or model_dir(folder), **options)


def config_of(folder):
    return json.loads((folder / "app" / "genai_config.json").read_text())


def refusal(bundle, folder, source=None, **options):
    with pytest.raises(partita.PartitaError) as caught:
        exported(bundle, folder, source, **options)
    assert not (folder / "app").exists()
    return str(caught.value)


def assert_runs_as_the_original(folder, model, plug_ins=(), atol=2e-4):
    feeds, wanted = zip(*decoder_steps(model, COUNTS), strict=True)
    got = stock_logits(folder / "app", [feed["input_ids"][0].tolist() for feed in feeds], plug_ins)
    np.testing.assert_allclose(got, [each["logits"][0, -1] for each in wanted], atol=atol)


@pytest.mark.slow
@pytest.mark.usefixtures("without_genai")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (causal_decoder(), GROWING),
        (grouped_decoder(), GROWING),
        (causal_decoder(window=3), FIXED),
        (causal_decoder(mask=False, positions="range"), FIXED | {"prompt_chunk": 1}),
    ],
)
def test_stock_genai_gives_the_originals_logits(model, options, tmp_path):
    result = exported(planned(tmp_path, model, CUT, **options), tmp_path)
    assert "onnxruntime-genai is not installed" in result.warnings[0]
    assert len(config_of(tmp_path)["model"]["decoder"]["pipeline"][0]) > 3
    assert_runs_as_the_original(tmp_path, model)


@pytest.mark.usefixtures("without_genai")
def test_a_head_size_that_the_graph_leaves_open_comes_from_the_folder(tmp_path):
    model = causal_decoder()
    for value in model.graph.input[-2 * LAYERS :]:
        value.type.tensor_type.shape.dim[3].dim_param = "head_size"
    exported(planned(tmp_path, model, [CPU], **GROWING), tmp_path, model_dir(tmp_path, head_dim=HEAD_SIZE))
    assert config_of(tmp_path)["model"]["decoder"]["head_size"] == HEAD_SIZE


@pytest.mark.slow
def test_with_a_fixed_cache_the_pad_token_is_a_token_like_any_other(tmp_path):
    model = causal_decoder()
    last_of_prompt = int(next(decoder_steps(model, COUNTS))[0]["input_ids"][0, -1])
    result = exported(
        planned(tmp_path, model, [CPU], **FIXED), tmp_path, model_dir(tmp_path, pad_token_id=last_of_prompt)
    )
    assert result.warnings == []
    assert config_of(tmp_path)["model"]["context_length"] == sum(COUNTS)
    assert_runs_as_the_original(tmp_path, model)


@pytest.mark.slow
@pytest.mark.parametrize(("runtime", "name", "atol"), [(WEBGPU, "WebGPU", 1e-3), (QNN, "QNN", 0.1)])
def test_a_stage_runs_on_its_provider_or_not_at_all(runtime, name, atol, tmp_path):
    require(runtime["provider"])
    model = causal_decoder()
    exported(planned(tmp_path, model, npu("Softmax", runtime=runtime), **FIXED), tmp_path)
    sessions = [each["session_options"] for each in config_of(tmp_path)["model"]["decoder"]["pipeline"][0].values()]
    on_device = [each for each in sessions if each["provider_options"]]
    assert {key for each in on_device for key in each["provider_options"][0]} == {name}
    assert {each["session.disable_cpu_ep_fallback"] for each in on_device} == {"1"}
    provider = find_provider(runtime["provider"])
    assert_runs_as_the_original(tmp_path, model, {provider.name: provider.package.get_library_path()}, atol)
    with pytest.raises(AssertionError, match=f"(?i){name}"):
        stock_logits(tmp_path / "app", [[2]])


@pytest.mark.usefixtures("without_genai")
def test_the_command_writes_a_folder_that_names_no_path(bundle, tmp_path):
    source = model_dir(tmp_path)
    options = {"tokenizer_class": "GPT2Tokenizer", "name_or_path": str(source), "tokenizer_file": str(source / "t")}
    (source / "tokenizer_config.json").write_text(json.dumps(options), "utf-16")
    (source / "chat_template.jinja").write_text("{{ messages }}", "utf-8-sig")
    (source / "generation_config.json").write_text('{"eos_token_id": [3, 4], "do_sample": true, "top_p": null}')
    outcome = command("export", bundle, "--format", "genai", "--model-dir", source, "--out", tmp_path / "app", "--json")
    files = contents(tmp_path / "app")
    assert {*outcome.json()["files"], "partita_export.json"} == set(files)
    assert files["chat_template.jinja"] == b"{{ messages }}"
    assert json.loads(files["tokenizer_config.json"]) == {"tokenizer_class": "GPT2Tokenizer"}
    assert not any(str(tmp_path.parent).encode() in data for data in files.values())
    config = config_of(tmp_path)
    assert (config["model"]["eos_token_id"], config["model"]["pad_token_id"]) == ([3, 4], 3)
    assert config["search"] == {"do_sample": True, "max_length": 64, "past_present_share_buffer": False}


@pytest.mark.usefixtures("without_genai")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"vocab_size": 50, "eos_token_id": 1, "n_positions": 40, "n_layer": 2, "pad_token_id": -1}),
        ("config.json", {"text_config": CONFIG | {"max_position_embeddings": 40}, "pad_token_id": None}),
        ("genai_config.json", {"model": {"vocab_size": 50, "eos_token_id": 1, "context_length": 40}}),
    ],
)
def test_it_reads_the_usual_forms_of_a_configuration(name, content, bundle, tmp_path):
    source = model_dir(tmp_path)
    (source / "config.json").unlink()
    (source / name).write_text(json.dumps(content))
    exported(bundle, tmp_path, source)
    model = config_of(tmp_path)["model"]
    assert (model["context_length"], model["pad_token_id"], model["decoder"]["head_size"]) == (40, 1, HEAD_SIZE)


@pytest.mark.usefixtures("without_genai")
def test_up_to_limits_the_context_and_samples_are_prompts(tmp_path, monkeypatch):
    bundle, steps = (
        planned(tmp_path, causal_decoder(mask=False, positions="range"), [CPU], up_to={"past": 9}, **GROWING),
        [],
    )
    real = check._feeds
    monkeypatch.setattr(check, "_feeds", lambda decoder, each: steps.append(each) or real(decoder, each))
    exported(bundle, tmp_path, samples=[{"input_ids": np.array([[7, 1, 8, 9, 10, 11, 12, 1]])}])
    assert config_of(tmp_path)["model"]["context_length"] == 9
    assert (steps[0][0], sum(map(len, steps[0]))) == ([7, 1, 8, 9, 10, 11, 12], 9)


@pytest.mark.usefixtures("without_genai")
def test_it_replaces_only_its_own_files(bundle, tmp_path):
    exported(bundle, tmp_path)
    (tmp_path / "app" / "notes.txt").write_text("mine")
    before = contents(tmp_path / "app")
    exported(bundle, tmp_path)
    assert contents(tmp_path / "app") == before
    (tmp_path / "app" / "genai_config.json").write_text("{}")
    with pytest.raises(partita.PartitaError, match=r"would replace .*genai_config\.json"):
        exported(bundle, tmp_path)
    with pytest.raises(partita.PartitaError, match=r"would replace .*tokenizer\.json"):
        partita.export(bundle, tmp_path / "saved", format="genai", model_dir=tmp_path / "saved")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"vocab_size": 51}, "another model than the bundle: its vocab_size is 51"),
        ({"num_hidden_layers": 3}, "it has 3 layers"),
        ({"eos_token_id": 50}, "eos_token_id 50 is not among"),
        ({"eos_token_id": None}, "eos_token_id: field required"),
        ({"max_position_embeddings": None}, "max_position_embeddings. Add that field"),
    ],
)
def test_a_wrong_configuration_is_refused(fields, message, bundle, tmp_path):
    assert message in refusal(bundle, tmp_path, model_dir(tmp_path, **fields))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer_config.json", None, "has no tokenizer_config.json"),
        ("config.json", "[]", "config.json should hold a JSON object"),
        ("config.json", "{", "malformed at line 1"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tokenizer.json", '{"model": {"vocab": {"a": 0, "b": 1}}}', "its tokenizer has 2 tokens"),
    ],
)
def test_a_missing_or_wrong_file_is_refused(name, text, message, bundle, tmp_path):
    path = model_dir(tmp_path) / name
    path.unlink() if text is None else path.write_text(text)
    assert message in refusal(bundle, tmp_path, path.parent)


def with_input(model, name):
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [1]))
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (layers(), {}, "is for a language model's decoder"),
        (causal_decoder(), {}, "This plan has no state"),
        (causal_decoder(), GROWING | {"dim": {"length": 1}}, "Partition with --cache for fixed sizes"),
        (causal_decoder(), GROWING | {"dim": {"batch": 2}}, "batch is fixed at 2"),
        (with_input(causal_decoder(), "speaker"), GROWING, 'also takes "speaker"'),
    ],
)
def test_a_plan_that_genai_cannot_feed_is_refused(model, options, message, tmp_path):
    assert message in refusal(planned(tmp_path, model, [CPU], **options), tmp_path)


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ({"runtime": {"provider": "azure"}}, 'Its provider is "azure"'),
        ({"computes_in": ["float16"]}, "describes a chip but names no provider"),
    ],
)
def test_a_device_that_genai_would_not_use_is_refused(device, message, tmp_path):
    bundle = planned(tmp_path, causal_decoder(), [{"name": "npu", "ops": "*", **device}, CPU], **GROWING)
    assert message in refusal(bundle, tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format", "genai", "--out", "app"], "needs --model-dir"),
        (["--model-dir", "saved", "--out", "app.onnx"], "only for --format genai"),
        (["--format", "genia", "--out", "app"], '"genai"'),
        (["--format", "genai", "--model-dir", "saved", "--out", "app.onnx"], "writes a folder"),
        (["--format", "genai", "--model-dir", "absent", "--out", "app"], "is not a folder"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = command("export", bundle, *flags)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_a_pipeline_that_gives_other_logits_is_not_written(bundle, tmp_path, monkeypatch):
    real = pipeline.with_growing_cache

    def altered(*arguments):
        stages = real(*arguments)
        next(node for node in stages[0].model.graph.node if node.op_type == "Tanh").op_type = "Sin"
        return stages

    monkeypatch.setattr(pipeline, "with_growing_cache", altered)
    assert "On onnxruntime, the pipeline's logits are not the bundle's" in refusal(bundle, tmp_path)


@pytest.mark.slow
def test_genai_fails_rather_than_skip_a_chunk(tmp_path, monkeypatch):
    """With too wide a window, it runs the pipeline once for a long prompt, as a version without windows would."""
    real = pipeline.SlidingWindow
    monkeypatch.setattr(pipeline, "SlidingWindow", lambda **fields: real(**fields | {"window_size": 99}))
    monkeypatch.setattr("partita.exporting.genai.genai_export.check_on_onnxruntime", lambda *arguments: None)
    message = refusal(planned(tmp_path, causal_decoder(), [CPU], **FIXED), tmp_path)
    assert "onnxruntime-genai can't run the pipeline" in message
    assert "did not run each chunk" in message
