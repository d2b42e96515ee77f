import asyncio
import zipfile
from contextlib import closing

from partita.bundles.staged_output import write_zip
from partita.service.jobs.backend import ZIP_FILE, Backend
from partita.service.store.entries import Store


def test_a_plan_that_is_deleted_while_it_is_zipped_downloads_and_leaves_no_zip(tmp_path, monkeypatch):
    with closing(Store(tmp_path, 10**6)) as store, store.scratch() as staged:
        staged.folder.mkdir()
        (staged.folder / "plan.json").write_text("{}")
        plan, bundle, _ = store.publish("plans", "a" * 32, staged.folder, "{}")

        def delete_and_zip(folder, target):
            store.delete("plans", plan.id)
            write_zip(folder, target)

        monkeypatch.setattr("partita.service.jobs.backend.write_zip", delete_and_zip)
        with bundle, asyncio.run(Backend(store, None, None, None, None, None).zip_of(plan, bundle)) as zipped:
            assert zipfile.Path(zipped.folder / ZIP_FILE, "plan.json").read_text() == "{}"
        assert (store.total_bytes, list(tmp_path.glob("zips/*"))) == (0, [])
