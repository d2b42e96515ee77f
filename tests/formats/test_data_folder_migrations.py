"""Migrating the data folders of the first release, also when the server is killed half-way."""

import itertools
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from partita import load_plan
from partita.basics.errors import InputError
from partita.migrations import data_folder
from partita.migrations.data_folder import STEPS, migrate
from partita.service.jobs.plan_sizes import sizes_of
from partita.service.jobs.plan_task import PlanMetadata
from partita.service.store.entries import Store

SAMPLES = Path(__file__).with_name("samples") / "version-1"
WITH_A_PLAN, WITH_JOBS = SAMPLES / "data.zip", SAMPLES / "every-field" / "data.zip"


def index_of(root):
    return closing(sqlite3.connect(root / "partita.db", isolation_level=None))


def after_a_power_cut(sample, root):
    """The sample, less the content of the files that the first release had not synced."""
    shutil.unpack_archive(sample, root)
    with index_of(root) as index:
        query = "SELECT kind, id, name FROM unsynced_files JOIN entries ON entry = position WHERE kind != 'zips'"
        unsynced = {root.joinpath(*row): root.joinpath(*row).read_bytes() for row in index.execute(query)}
    for path in unsynced:
        path.write_bytes(b"")
    return unsynced


def opened_contents(root):
    """Every entry and every file, once a store has opened the folder."""
    with closing(Store(root, 10**9)) as store:
        rows = store.database.rows("SELECT kind, id, about FROM entries ORDER BY position")
    files = [path for path in root.rglob("*") if path.is_file() and not path.name.startswith("partita.")]
    return rows, {path.relative_to(root): path.read_bytes() for path in files}


def test_a_plan_gets_its_files_and_its_sizes_and_loses_its_zip(tmp_path):
    unsynced = after_a_power_cut(WITH_A_PLAN, tmp_path)
    with closing(Store(tmp_path, 10**9)) as store:
        [plan], [model] = store.newest("plans"), store.newest("models")
        assert store.total_bytes == plan.bytes + model.bytes
    assert unsynced
    assert {path: path.read_bytes() for path in unsynced} == unsynced
    assert PlanMetadata.model_validate_json(plan.metadata_json).outline.sizes == sizes_of(
        load_plan(tmp_path / "plans" / plan.id)
    )
    assert not (tmp_path / "zips").exists()


@pytest.mark.parametrize("content", ["{", "[]", '{"tensors": 1}', None])
def test_a_damaged_or_missing_plan_file_does_not_stop_the_server(tmp_path, content):
    shutil.unpack_archive(WITH_A_PLAN, tmp_path)
    with index_of(tmp_path) as index:
        index.execute("DELETE FROM unsynced_files")
    [path] = tmp_path.glob("plans/*/plan.json")
    path.unlink() if content is None else path.write_text(content)
    with closing(Store(tmp_path, 10**9)) as store:
        [plan] = store.newest("plans")
    assert PlanMetadata.model_validate_json(plan.metadata_json).outline.sizes is None


def test_a_job_has_every_file_that_its_request_lists(tmp_path):
    after_a_power_cut(WITH_JOBS, tmp_path)
    opened_contents(tmp_path)
    requests = {path.parent: json.loads(path.read_bytes()) for path in tmp_path.glob("jobs/*/request.json")}
    listed = [job / "model" / name for job, request in requests.items() for name in request["model_files"]]
    assert [path.is_file() for path in listed] == [True, True]
    assert not any(request.get("graph") for request in requests.values())


def migrate_until_killed(root, point):
    """Ends the process, with no clean-up, before the migration's statement or sync of this number."""
    points = itertools.count()

    def step(_):
        if next(points) == point:
            os._exit(9)

    data_folder.sync = step
    with index_of(root) as index:
        index.set_trace_callback(step)
        migrate(index, root)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [WITH_A_PLAN, WITH_JOBS], ids=["plan", "jobs"])
def test_a_kill_at_any_point_loses_nothing(sample, tmp_path):
    after_a_power_cut(sample, tmp_path / "whole")
    expected = opened_contents(tmp_path / "whole")
    for point in itertools.count():
        root = tmp_path / str(point)
        after_a_power_cut(sample, root)
        if (child := os.fork()) == 0:
            try:
                migrate_until_killed(root, point)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert opened_contents(root) == expected, point
        if status != 9:
            break
    assert status == 0
    assert point > 3 * len(STEPS)


def test_a_failed_step_changes_nothing_and_an_older_release_refuses_a_finished_one(tmp_path):
    def add_owner(index, root):
        index.execute("ALTER TABLE entries ADD COLUMN owner TEXT DEFAULT 'nobody'")

    def broken(index, root):
        add_owner(index, root)
        index.execute("SELECT broken")

    shutil.unpack_archive(WITH_A_PLAN, tmp_path)
    with index_of(tmp_path) as index:
        with pytest.raises(sqlite3.Error):
            migrate(index, tmp_path, [*STEPS, broken])
        migrate(index, tmp_path, [*STEPS, add_owner])
        assert sorted(index.execute("SELECT kind, owner FROM entries")) == [("models", "nobody"), ("plans", "nobody")]
    with pytest.raises(InputError, match="A newer Partita"):
        Store(tmp_path, 10**6)
