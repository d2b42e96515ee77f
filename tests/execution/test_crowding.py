import pytest

from partita import Executor
from partita.execution import loaded_piece, local_engine
from tests.support.command import partition
from tests.support.onnx_models import model_from, saved


@pytest.mark.parametrize(("threads", "in_flight", "quiet"), [(1, 1, 0), (2, 1, 2), (1, 2, 3)])
def test_only_pieces_that_share_their_cores_never_spin(tmp_path, monkeypatch, threads, in_flight, quiet):
    model = model_from("g (float[8] x) => (float[8] y) { a = Sin(x)  b = Cos(x)  y = Add(a, b) }")
    runtime = {"threads": threads}
    devices = [{"name": op, "ops": [op], "runtime": runtime} for op in ("Sin", "Cos", "Add")]
    partition(saved(model, tmp_path), devices, tmp_path / "bundle")
    sessions, open_session = [], loaded_piece.open_session
    monkeypatch.setattr(local_engine, "usable_cores", lambda: 2)
    monkeypatch.setattr(
        loaded_piece, "open_session", lambda *given: sessions.append(open_session(*given)) or sessions[-1]
    )
    with Executor.open(tmp_path / "bundle", in_flight=in_flight):
        assert [spins(session) for session in sessions] == [False] * quiet + [True] * (3 - quiet)


def spins(session):
    try:
        return session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") != "0"
    except RuntimeError:
        return True
