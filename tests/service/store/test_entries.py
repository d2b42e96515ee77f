import hashlib
import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita.basics.errors import InputError
from partita.service.store.entries import Store

BIG = 40_000


def name(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def put(store, number, size=100, kind="plans", key=None):
    """A lease on the entry."""
    with store.scratch() as staged:
        staged.folder.mkdir()
        (staged.folder / "file").write_bytes(bytes([number % 256]) * size)
        return store.publish(kind, name(number), staged.folder, "{}", key)[1]


def ids(store, kind="plans"):
    return {entry.id for entry in store.newest(kind)}


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path, max_bytes=350)) as opened:
        yield opened


def test_the_least_recently_used_is_evicted(store):
    for number in range(3):
        put(store, number).close()
    store.open("plans", name(0))[1].close()
    put(store, 3).close()
    assert ids(store) == {name(0), name(2), name(3)}
    assert not (store.root / "plans" / name(1)).exists()


def test_what_is_in_use_and_jobs_are_never_evicted(store):
    put(store, 9, kind="jobs").close()
    with put(store, 0) as held:
        for number in range(1, 6):
            put(store, number).close()
        assert ids(store) == {name(0), name(5)}
        assert (held.folder / "file").read_bytes() == bytes(100)
    assert ids(store, "jobs") == {name(9)}


def test_a_deleted_entry_stays_readable_until_its_last_lease(store):
    with put(store, 1, key="request") as held:
        assert store.delete("plans", name(1))
        assert store.open("plans", name(1)) is None
        assert store.open_for_request("request") is None
        assert (held.folder / "file").exists()
    assert not held.folder.exists()
    assert not store.delete("plans", name(1))


def test_an_entry_published_again_while_its_deleted_self_is_read_survives(store):
    with put(store, 1) as held:
        store.delete("plans", name(1))
        put(store, 1).close()
    assert (held.folder / "file").exists()
    assert ids(store) == {name(1)}


def test_a_failed_commit_leaves_nothing(store):
    with store.database.transaction() as index:
        index.execute("CREATE TRIGGER full BEFORE INSERT ON entries BEGIN SELECT RAISE(FAIL, 'full'); END")
    with pytest.raises(sqlite3.Error):
        put(store, 1)
    store.wait_for_removals()
    assert list(store.root.glob("*/*")) == []
    assert store.total_bytes == 0


def test_start_up_repairs_what_a_power_cut_left(tmp_path):
    with closing(Store(tmp_path, 10**6)) as store:
        for number, size in enumerate([100, 100, BIG, BIG]):
            put(store, number, size).close()
    plans = tmp_path / "plans"
    (plans / name(1)).rename(plans / name(7))
    (plans / name(2)).rename(tmp_path / "scratch" / name(2))
    with closing(Store(tmp_path, 10**6)) as store:
        assert ids(store) == {path.name for path in plans.iterdir()} == {name(0), name(3)}
        assert store.total_bytes == 100 + BIG
        assert list((tmp_path / "scratch").iterdir()) == []


@pytest.mark.parametrize("in_use", [False, True])
def test_an_entry_that_was_removed_by_hand_is_missing_and_can_be_made_again(store, in_use):
    lease = put(store, 0, key="request")
    if not in_use:
        lease.close()
    shutil.rmtree(lease.folder)
    assert (store.open("plans", name(0)), store.open_for_request("request")) == (None, None)
    put(store, 0, key="request").close()
    lease.close()
    assert (store.open_for_request("request")[1].folder / "file").read_bytes() == bytes(100)
    assert store.total_bytes == 100


def test_uses_are_remembered_across_a_restart(tmp_path):
    with closing(Store(tmp_path, 250)) as store:
        put(store, 0).close()
        put(store, 1).close()
        store.open("plans", name(0))[1].close()
    with closing(Store(tmp_path, 250)) as store:
        put(store, 2).close()
        assert ids(store) == {name(0), name(2)}


def test_a_folder_serves_one_server(store):
    with pytest.raises(InputError, match="Another server"):
        Store(store.root, 1)


def test_a_folder_of_someone_elses_models_is_left_alone(tmp_path):
    theirs = tmp_path / "models" / name(0) / "weights.bin"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("precious")
    with pytest.raises(InputError, match="Choose an empty --data-dir"):
        Store(tmp_path, 1)
    assert theirs.read_text() == "precious"


def test_a_damaged_index_is_named(tmp_path):
    (tmp_path / "partita.db").write_text("not a database, " * 100)
    with pytest.raises(InputError, match=r"Can't open partita\.db"):
        Store(tmp_path, 1)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["put", "open", "delete", "release"]), st.integers(0, 5)), max_size=30))
def test_the_index_the_folders_and_the_leases_always_agree(tmp_path_factory, steps):
    with closing(Store(tmp_path_factory.mktemp("store"), 350)) as store:
        held = []
        for action, number in steps:
            if action == "put":
                held.append(put(store, number))
            elif action == "open" and (found := store.open("plans", name(number))):
                held.append(found[1])
            elif action == "delete":
                store.delete("plans", name(number))
            elif action == "release" and held:
                held.pop(number % len(held)).close()
            folders = {path.parent.name for path in store.root.glob("plans/*/file")}
            assert folders == ids(store) | {lease.folder.name for lease in held}
            assert store.total_bytes == 100 * len(ids(store))


def test_an_export_is_evicted_with_its_plan(store):
    put(store, 0).close()
    with store.scratch() as staged:
        staged.folder.mkdir()
        (staged.folder / "model.onnx").write_bytes(bytes(100))
        store.publish("exports", name(0) + "ab", staged.folder, "{}")[1].close()
    put(store, 1).close()
    assert ids(store, "exports") == {name(0) + "ab"}
    put(store, 2).close()
    assert (ids(store), ids(store, "exports"), store.total_bytes) == ({name(1), name(2)}, set(), 200)
