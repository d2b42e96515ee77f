"""Calls that misbehave in a worker, and a plug-in that does so on request."""

import mmap
import os
import signal
import time
from pathlib import Path

from partita.service.workers.worker import Continuation, report_progress


def crash():
    signal.raise_signal(signal.SIGSEGV)


def hang():
    report_progress("hanging", None)
    time.sleep(600)


def hog(size):
    kept = b"x" * size
    time.sleep(600)
    return len(kept)


def overlapping(work, *arguments):
    return Continuation(lambda cancel: work(*arguments), 3)


def briefly_hog(size):
    """Its process, and when it held the memory."""
    began, kept = time.monotonic(), b"x" * size
    time.sleep(0.2)
    del kept
    return os.getpid(), began, time.monotonic()


def await_file(path):
    while not path.exists():
        time.sleep(0.005)
    return os.getpid()


def read_mapped(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        total = sum(mapped[:: mmap.PAGESIZE])
        time.sleep(0.2)
    return total


def token():
    return os.environ.get("PARTITA_TOKEN")


def install_plug_in(folder):
    """The variables under which a server has the partitioner "held", which waits while the file `hold` exists."""
    info = Path(folder) / "held-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: held\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[partita.partitioners]\nheld = held_plug_in:Held\n")
    (info.parent / "held_plug_in.py").write_text(_PLUG_IN)
    return {"PYTHONPATH": str(folder)}


_PLUG_IN = '''
import os, pathlib, time
from partita import ModelPartitioner, Placement

class Held(ModelPartitioner):
    """Waits for a file to go."""

    name = "held"

    def __init__(self, hold=""):
        self.hold = pathlib.Path(hold)

    def place(self, problem):
        with self.hold.with_suffix(".runs").open("a") as runs:
            print(os.getpid(), file=runs)
        while self.hold.exists():
            time.sleep(0.01)
        return Placement({node.name: problem.candidates(node)[0] for node in problem.nodes})
'''
