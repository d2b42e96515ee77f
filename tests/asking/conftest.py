import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from partita.runtime.provider_process import ProviderProcess


@pytest.fixture(scope="module", autouse=True)
def _one_process_for_the_mock(tmp_path_factory):
    """Starting a process is most of a test's time. Real providers, and a mock that crashes or hangs, get their own."""
    folder, shared = tmp_path_factory.mktemp("mock"), {}

    def process_for(device, provider, timeout_s, log):
        habits = os.environ.get("MOCK_PROVIDER")
        if provider != "mock" or not habits or "crashes_on" in habits or "hangs_on" in habits:
            return ProviderProcess(device, provider, timeout_s, log)
        (folder / "habits.json").write_text(habits)
        if device not in shared:
            with pytest.MonkeyPatch.context() as starting:
                starting.setenv("MOCK_PROVIDER_FILE", str(folder / "habits.json"))
                shared[device] = ProviderProcess(device, provider, timeout_s, folder / f"{len(shared)}.log")
            stack.callback(shared[device].close)
        return SimpleNamespace(info=shared[device].info, load=shared[device].load, close=lambda: None)

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr("partita.asking.support_query.ProviderProcess", process_for)
        yield
