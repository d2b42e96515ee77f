"""Samples reach every interface, count in the plan's id, stay out of the bundle, and are refused with a cause."""

import base64
import io
import json
import zipfile

import numpy as np
import pytest

import partita
from tests.support import command
from tests.support.http_requests import problem
from tests.support.onnx_models import CPU, floats, model_from, npu, saved
from tests.support.server import shared_server

DEVICES = npu("MatMul", "Relu", computes_in=["float16"])
FEEDS = [{"x": floats(2, 8)}, {"x": floats(3, 8)}]


def model():
    return model_from("g (float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w) y = Relu(a) }", w=floats(8, 8))


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def folder_of(path, **files):
    path.mkdir()
    for name, content in files.items():
        (path / f"{name}.npz").write_bytes(content)
    return path


def posted(*samples, **fields):
    files = [("model", ("m.onnx", model().SerializeToString())), *(("samples", each) for each in samples)]
    return shared_server().http.post("/v1/partitions", files=files, data={"devices": json.dumps(DEVICES), **fields})


def test_the_id_follows_the_arrays_and_not_their_files(tmp_path):
    plain = folder_of(tmp_path / "plain", a=npz(**FEEDS[0]), b=npz(**FEEDS[1]))
    (plain / ".DS_Store").write_text("A file manager left this.")
    packed = folder_of(tmp_path / "packed", p=npz(np.savez_compressed, **FEEDS[0]), q=npz(**FEEDS[1]))
    as_lists = [{"x": feed["x"].tolist()} for feed in FEEDS]
    same = [plain, packed, [packed / "p.npz", FEEDS[1]], FEEDS, as_lists]
    assert len({partita.partition(model(), DEVICES, samples=each).id for each in same}) == 1
    others = [{}, {"samples": FEEDS}, {"samples": FEEDS[0]}, {"samples": [FEEDS[0], {"x": -FEEDS[1]["x"]}]}]
    others += [{"min_sqnr_db": 40}, {"min_sqnr_db": "none"}]
    assert len({partita.partition(model(), DEVICES, **each).id for each in others}) == len(others)


def test_a_bundle_holds_nothing_of_the_samples(tmp_path):
    (tmp_path / "patient-7.npz").write_bytes(npz(**FEEDS[0]))
    partita.partition(model(), DEVICES, samples=tmp_path / "patient-7.npz", out=tmp_path / "bundle")
    partita.partition(model(), DEVICES, out=tmp_path / "without")
    files = {path.name: path.read_bytes() for path in (tmp_path / "bundle").iterdir()}
    assert files.keys() == {path.name for path in (tmp_path / "without").iterdir()}
    assert not any(mark in each for each in files.values() for mark in (b"patient-7", FEEDS[0]["x"].tobytes()))


BAD = {
    "a wrong name": (npz(xx=floats(2, 8)), 'no input "xx"'),
    "unnamed arrays": (npz(lambda file: np.savez(file, floats(2, 8))), "Name the arrays"),
    "a wrong type": (npz(x=np.ones((2, 8))), '.astype("float32")'),
    "a wrong shape": (npz(x=floats(2, 7)), "Reshape it"),
    "no input": (npz(), "Missing input"),
    "NaN": (npz(x=np.full((2, 8), np.nan, np.float32)), 'NaN in "x"'),
    "a pickle": (npz(x=np.array([{}], object)), "pickled"),
    "a cut file": (npz(**FEEDS[0])[:-30], "not a whole .npz file"),
}


@pytest.mark.parametrize(("content", "cause"), BAD.values(), ids=BAD)
def test_a_bad_sample_is_named_with_the_cause(content, cause, tmp_path):
    folder = folder_of(tmp_path / "samples", good=npz(**FEEDS[0]), wrong=content)
    path, bundle = saved(model(), tmp_path), tmp_path / "bundle"
    command.partition(path, [CPU], bundle)
    devices = command.write_json(tmp_path / "devices.json", DEVICES)
    for words in ["verify", bundle, "--model", path], ["partition", path, "--devices", devices, "--out", bundle]:
        outcome = command.partita(*words, "--samples", folder)
        assert (outcome.status, "wrong.npz" in outcome.err, cause in outcome.err) == (2, True, True), outcome.err


def refused(**options):
    with pytest.raises(partita.PartitaError) as caught:
        partita.partition(model(), DEVICES, **options)
    assert [caught.value.field] == list(options)
    return caught.value.message


def test_a_folder_must_hold_samples_and_nothing_else(tmp_path):
    assert "Check the path" in refused(samples=tmp_path / "missing")
    assert "is empty" in refused(samples=tmp_path)
    (tmp_path / "a.npz").write_bytes(npz(**FEEDS[0]))
    (tmp_path / "b.npy").write_bytes(b"")
    assert 'b.npy", which is not an .npz file' in refused(samples=tmp_path)


def test_a_dict_is_named_by_its_position():
    assert "number 2 should be a dict of rectangular arrays" in refused(samples=[FEEDS[0], {"x": [[1], [1, 2]]}])
    assert "should be a path" in refused(samples=[floats(2, 8)])


@pytest.mark.parametrize("given", [-1, "nan", "inf", "loud", True, [30]])
def test_the_least_sqnr_is_a_number_or_none(given):
    assert "a number from 0 up, or none" in refused(min_sqnr_db=given)


def test_the_limits_hold_for_all_samples_together_once_unpacked(tmp_path, monkeypatch):
    assert "the limit is 1,000" in refused(samples=FEEDS[:1] * 1001)
    monkeypatch.setattr("partita.runtime.sample_files.MAX_SAMPLE_BYTES", 50_000)
    ones = npz(np.savez_compressed, x=np.ones((1000, 8), np.float32))
    folder = folder_of(tmp_path / "samples", a=ones, b=ones)
    assert partita.partition(model(), DEVICES, samples=folder / "a.npz").subgraphs
    assert "Give fewer or smaller" in refused(samples=folder)


def test_compression_that_the_limit_cannot_bound_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", npz(lambda file: np.save(file, floats(2, 8))))
    assert "numpy.savez" in refused(samples=tmp_path)


def test_verify_runs_every_sample(tmp_path):
    def clipped(limit):
        return model_from("g (float[n, 8] x) => (float[n, 8] y) { y = Min(x, limit) }", limit=np.float32(limit))

    partita.partition(clipped(100), [CPU], out=tmp_path / "bundle")
    assert partita.verify(tmp_path / "bundle", clipped(200), samples=FEEDS).ok
    assert not partita.verify(tmp_path / "bundle", clipped(200), samples=[*FEEDS, {"x": 500 * floats(2, 8)}]).ok


@pytest.mark.slow
def test_a_server_finds_a_stored_plan_only_for_the_same_samples():
    server, files = shared_server(), [(f"{number}.npz", npz(**feed)) for number, feed in enumerate(FEEDS)]
    local = partita.partition(model(), DEVICES, samples=FEEDS)
    replies = [posted(*files), posted(*files), posted(files[0]), posted(*files, min_sqnr_db="none")]
    assert [each.status_code for each in replies] == [201, 200, 201, 201]
    assert [each.json()["id"] == local.id for each in replies] == [True, True, False, False]
    assert partita.partition(model(), DEVICES, samples=FEEDS, server=server.url).id == local.id
    digest = server.http.post("/v1/models", files={"model": model().SerializeToString()}).json()["digest"]
    samples = [{"base64": base64.b64encode(content).decode()} for _, content in files]
    body = {"model": digest, "devices": DEVICES, "samples": samples}
    assert server.http.post("/v1/partitions", json=body).json()["id"] == local.id


@pytest.mark.slow
def test_a_server_reads_no_path_and_names_a_bad_upload(tmp_path):
    (tmp_path / "a.npz").write_bytes(npz(**FEEDS[0]))
    problem(posted(samples=str(tmp_path / "a.npz")), 400, "file-expected")
    body = {"model": "0" * 64, "devices": DEVICES, "samples": [str(tmp_path)]}
    problem(shared_server().http.post("/v1/partitions", json=body), 400, "file-expected")
    assert '"p.npz"' in problem(posted(("p.npz", BAD["a pickle"][0])), 400, "bad-samples-file")["detail"]
    assert '"s.npz"' in problem(posted(("s.npz", BAD["a wrong shape"][0])), 400, "bad-samples")["detail"]
