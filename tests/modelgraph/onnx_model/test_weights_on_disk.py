"""External data, and large weights on their way into a bundle."""

import hashlib
import os
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest

from partita.basics.errors import InputError
from partita.basics.progress import no_progress
from partita.modelgraph.model import Piece, ReadOptions, Target
from partita.modelgraph.model_writer import write_pieces
from partita.modelgraph.onnx_model.files import piece_files
from partita.modelgraph.onnx_model.onnx_reader import external_data_files, read_onnx
from tests.support.onnx_models import CPU, cut, floats, model_from, npu, refusal, saved
from tests.support.onnx_oracle import run_whole

X = {"x": floats(2, 50)}
TIED = """g (float[2,50] x) => (float[50,2] y) {
    a = MatMul(x, tied)  b = Sin(a)  c = MatMul(b, own)  d = Sin(c)
    e = MatMul(d, tied)  r = Reshape(e, shape)  y = Sin(r) }"""


def tied_model():
    return model_from(TIED, tied=floats(50, 50), own=floats(50, 50, seed=1), shape=[50, 2])


def with_external_data(folder, model=None, location="weights.bin"):
    (folder / location).parent.mkdir(exist_ok=True, parents=True)
    options = {"location": location, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model or tied_model(), folder / "model.onnx", save_as_external_data=True, **options)
    return folder / "model.onnx"


def relocated(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    return saved(model, path.parent)


def whole_piece(model):
    graph = model.graph
    return Piece("piece.onnx", tuple(node.name for node in graph.nodes), graph.inputs, graph.outputs, Target())


@pytest.mark.parametrize("location", ["weights.bin", "data/weights.bin", "shared_000.data"])
def test_external_data_with_a_reshapes_shape_in_it(tmp_path, location):
    path = with_external_data(tmp_path, location=location)
    result = cut(tmp_path, path, npu("Sin"), X, want=run_whole(tied_model(), X))
    assert result.tensors("internal")["r"]["shape"] == [50, 2]
    assert external_data_files(path) == {location: tmp_path / location}


def test_a_weight_that_several_pieces_read_is_stored_once(tmp_path):
    result = cut(tmp_path, tied_model(), npu("Sin"), X)
    assert [subgraph["data_files"] for subgraph in result.on("cpu")] == [["shared_000.data"], [], ["shared_000.data"]]
    assert sum(path.read_bytes().count(floats(50, 50).tobytes()) for path in result.bundle.iterdir()) == 1
    for name, digest in result.plan["sha256"].items():
        assert hashlib.sha256((result.bundle / name).read_bytes()).hexdigest() == digest


def test_a_large_piece_gets_aligned_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(piece_files, "LARGE_PIECE", 15_000)
    result = cut(tmp_path, tied_model(), [CPU], X)
    assert result.plan["data_files"] == ["subgraph_000.onnx.data"]
    weights = result.piece(result.subgraphs[0]).graph.initializer
    offsets = {w.name: entry.value for w in weights for entry in w.external_data if entry.key == "offset"}
    assert offsets == {"tied": "0", "own": "12288"}


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("large_piece", [0, 1 << 20])
def test_large_weights_in_constants_bodies_and_float_data(tmp_path, monkeypatch, is_external, large_piece):
    monkeypatch.setattr(piece_files, "LARGE_PIECE", large_piece)
    model = model_from("""g (float[2,50] x, bool c) => (float[2,50] y) {
        k = Constant <value = float[1] {0}> ()  a = MatMul(x, k)
        y = If <then_branch = t () => (float[2,50] r) {
                    j = Constant <value = float[1] {0}> ()  s = MatMul(a, j)  r = MatMul(s, w) },
                else_branch = e () => (float[2,50] r) { r = Neg(a) }> (c) }""")
    branch = model.graph.node[2].attribute[0].g
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(floats(50, 50)))
    branch.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(floats(50, 50, seed=1)))
    branch.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, [50, 50], floats(2500, seed=2)))
    feed = X | {"c": np.array(True)}
    want = run_whole(model, feed)
    result = cut(
        tmp_path, with_external_data(tmp_path, model) if is_external else model, npu("MatMul"), feed, want=want
    )
    assert [instance["weight_bytes"] for instance in result.plan["instances"]] == [10_000, 20_000]


def test_planning_reads_no_weight_of_a_model_over_2_gb(tmp_path):
    model = model_from("g (int64[2] x) => (float[2,1024] y) { a = Gather(u, x)  b = Gather(v, x)  y = Add(a, b) }")
    rows = 300_000
    for position, name in enumerate("uv"):
        tensor = model.graph.initializer.add(name=name, data_type=1, dims=[rows, 1024], data_location=1)
        tensor.external_data.add(key="location", value="weights")
        tensor.external_data.add(key="offset", value=str(position * rows * 4096))
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2 * rows * 4096)
    graph = read_onnx(saved(model, tmp_path), ReadOptions()).graph
    os.truncate(tmp_path / "weights", 0)  # Ends the hashing.
    assert (graph.tensors["v"].bytes, graph.tensors["y"].shape) == (rows * 4096, (2, 1024))
    assert graph.nodes[0].accessed_bytes == 16 + 2 * 2 * 4096


@pytest.mark.slow
def test_embedded_weights_are_streamed(tmp_path):
    path = saved(
        model_from("g (float[1] x) => (float[?] y) { y = Add(x, w) }", w=np.ones(8 << 20, np.float32)), tmp_path
    )
    shares = []
    tracemalloc.start()
    model = read_onnx(path, ReadOptions())
    write_pieces([(model, [whole_piece(model)])], tmp_path, lambda stage, done: shares.append(done))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    assert shares == sorted(shares) != []
    assert model.digest == hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_digest_covers_external_data(tmp_path):
    path = with_external_data(tmp_path)
    before = read_onnx(path, ReadOptions()).digest
    assert read_onnx(path, ReadOptions()).digest == before
    with (tmp_path / "weights.bin").open("r+b") as file:
        file.write(b"x")
    assert read_onnx(path, ReadOptions()).digest != before


@pytest.mark.parametrize("linked", [("model.onnx", "weights.bin"), ("model.onnx",)])
def test_links_are_followed_but_not_for_uploads(tmp_path, linked):
    with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in linked:
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    cut(tmp_path, tmp_path / "snapshot/model.onnx", npu("Sin"), X, want=run_whole(tied_model(), X))
    with pytest.raises(InputError, match=r"symbolic link|missing"):
        read_onnx(tmp_path / "snapshot/model.onnx", ReadOptions(follow_links=False))


@pytest.mark.parametrize(
    "location", ["../weights.bin", "a/../../weights.bin", "..\\weights.bin", "{}/weights.bin", "C:w"]
)
def test_external_data_never_leaves_the_models_folder(tmp_path, location):
    path = with_external_data(tmp_path / "inner")
    shutil.copy(tmp_path / "inner/weights.bin", tmp_path)
    assert "outside the model's folder" in refusal(tmp_path, relocated(path, location.format(tmp_path)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "missing"), (bytes(100), "truncated"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_external_data_that_is_not_all_there(tmp_path, content, cause):
    path = with_external_data(tmp_path)
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    message = refusal(tmp_path, path)
    assert cause in message
    assert "weights.bin" in message


def test_a_model_that_changes_after_it_was_read_is_refused(tmp_path):
    model = read_onnx(with_external_data(tmp_path), ReadOptions())
    with (tmp_path / "weights.bin").open("ab") as file:
        file.write(b"more")
    with pytest.raises(InputError, match="changed while"):
        write_pieces([(model, [whole_piece(model)])], tmp_path, no_progress)


def test_the_free_space_is_checked_before_writing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    assert "Free some space" in refusal(tmp_path, tied_model())
