import shutil
import zipfile

import pytest

from partita import Executor, PartitaError
from partita.bundles import bundle as bundles
from tests.support.bundles import bundle_of, contents, devices_for, edit_plan, layers, npz, plan_of
from tests.support.command import partita, partition
from tests.support.onnx_models import floats, model_from
from tests.support.onnx_oracle import assert_same, run_whole

FEED = {"x": floats(2, 8)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return bundle_of(tmp_path_factory.mktemp("original"), layers(), devices_for(["MatMul"]))


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


def refusal(bundle):
    folder = bundle.parent
    outcome = partita("run", bundle, "--inputs", npz(folder / "in.npz", **FEED), "--out", folder / "out.npz")
    assert outcome.status == 2
    assert not (folder / "out.npz").exists()
    return outcome.err


def zipped(bundle, prefix="", **more):
    with zipfile.ZipFile(bundle.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {**contents(bundle), **more}.items():
            archive.writestr(prefix + name, data)
    return bundle.with_suffix(".zip")


def linked(bundle):
    (bundle.parent / "links").mkdir()
    for path in bundle.iterdir():
        (bundle.parent / "links" / path.name).symlink_to(path)
    return bundle.parent / "links"


def resaved(bundle):
    text = (bundle / "plan.json").read_text().replace("\n", "\r\n")
    (bundle / "plan.json").write_bytes(text.encode("utf-16"))
    return bundle


@pytest.mark.parametrize("form", [str, zipped, linked, resaved, lambda b: zipped(b, "top/"), lambda b: b / "plan.json"])
def test_a_bundle_opens_in_each_of_its_forms(bundle, form):
    with Executor.open(form(bundle)) as executor:
        assert_same(executor.run(FEED), run_whole(layers(), FEED))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda plan: plan.update(format_version=2), "format version 2"),
        (lambda plan: plan.pop("format_version"), "no format_version"),
        (lambda plan: plan.pop("subgraphs"), "subgraphs"),
        (lambda plan: plan.update(in_flight=0), "in_flight"),
        (lambda plan: plan["subgraphs"].reverse(), "no earlier subgraph writes"),
        (lambda plan: plan["subgraphs"].pop(), 'no subgraph writes the output "y"'),
        (lambda plan: plan["subgraphs"][1].update(output_indexes=[0]), "a second time"),
        (lambda plan: plan["subgraphs"][0].update(input_indexes=[-2]), "the model has 1 inputs"),
        (lambda plan: plan["subgraphs"][0].update(input_names=[]), "more or fewer input_names"),
        (lambda plan: plan["subgraphs"][0].update(input_names=["other"]), 'disagree about "other", "x"'),
        (lambda plan: plan["subgraphs"][0].update(file="../model.onnx"), "not a plain name"),
        (lambda plan: plan["subgraphs"][0].update(data_files=["/weights"]), "not a plain name"),
        (lambda plan: plan["sha256"].update({"..": ""}), "not a plain name"),
        (lambda plan: plan["tensors"][0].update(dtype="decimal"), "decimal"),
        (lambda plan: plan["instances"][0]["runtime"].update(provider="npu9000"), 'no execution provider "npu9000"'),
    ],
)
def test_a_plan_that_cannot_run_is_refused(bundle, change, said):
    edit_plan(bundle, change)
    assert said in refusal(bundle)


def test_a_bundle_of_links_into_a_content_store_runs(tmp_path):
    text = "g (float[1, 1024] x) => (float[1, 1024] y) { a = MatMul(x, w) t = Tanh(a) y = MatMul(t, w) }"
    model, feed = model_from(text, w=floats(1024, 1024) / 32), {"x": floats(1, 1024)}
    bundle = bundle_of(tmp_path, model, devices_for(["MatMul"]))
    assert plan_of(bundle)["data_files"]
    for number, path in enumerate(list(bundle.iterdir())):
        (tmp_path / str(number)).mkdir()
        path.symlink_to(path.rename(tmp_path / str(number) / "blob"))
    with Executor.open(bundle) as executor:
        assert_same(executor.run(feed), run_whole(model, feed))


def test_damaged_files_are_named(bundle):
    piece = bundle / "subgraph_002.onnx"
    piece.write_bytes(piece.read_bytes()[:40])
    assert 'subgraph 2 (subgraph_002.onnx) on "a" needs, has changed' in refusal(bundle)
    with pytest.raises(PartitaError, match="needs, has changed") as caught:
        Executor.open(bundle)
    assert (caught.value.code, caught.value.message in refusal(bundle)) == ("damaged-bundle", True)
    edit_plan(bundle, lambda plan: plan["sha256"].pop(piece.name))
    with pytest.raises(PartitaError, match=r'load subgraph 2 \(subgraph_002.onnx\) on "a"'):
        Executor.open(bundle)
    piece.unlink()
    assert 'lacks "subgraph_002.onnx"' in refusal(bundle)
    (bundle / "plan.json").write_text('{"format_version": 1,')
    assert "malformed at line 1" in refusal(bundle)
    (bundle / "plan.json").unlink()
    assert "has no plan.json" in refusal(bundle)
    assert "There is no bundle" in refusal(bundle.with_name("absent"))


def test_a_cut_zip_and_a_zip_bomb_are_refused(bundle, monkeypatch):
    archive = zipped(bundle)
    archive.write_bytes(archive.read_bytes()[:-30])
    assert "can't be unzipped" in refusal(archive)
    monkeypatch.setattr(bundles, "ALWAYS_UNPACKED_BYTES", 2**20)
    assert "times its size" in refusal(zipped(bundle, **{"subgraph_000.onnx": bytes(2**23)}))


def test_only_the_files_of_the_plan_are_unpacked(bundle):
    with bundles.open_bundle(zipped(bundle, **{"../stray": b"", "stray": b""})) as opened:
        assert contents(opened.folder) == contents(bundle)
        assert not (opened.folder.parent / "stray").exists()
    assert not opened.folder.exists()


def test_a_json_graph_cannot_be_run(tmp_path):
    graph = {"inputs": ["x"], "outputs": ["y"], "nodes": [{"name": "n", "op": "f", "inputs": ["x"], "outputs": ["y"]}]}
    partition(graph, devices_for(), tmp_path / "bundle")
    assert "JSON graph" in refusal(tmp_path / "bundle")
