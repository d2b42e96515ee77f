"""The command line, as tests call it."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass

from partita.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def partita(*words):
    """Runs the command in this process, which saves its start-up time."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return Outcome(status, out.getvalue(), err.getvalue())


def partita_process(*words, **options):
    """Runs the command in a process of its own."""
    command = [sys.executable, "-m", "partita", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def partition(model, devices, out, *flags):
    """The plan, as a dict. `model` is a path or a JSON graph; `devices` a preset's name, a path or a list."""
    if isinstance(model, dict):
        model = write_json(out.with_name(f"{out.name}.graph.json"), model)
    if isinstance(devices, list):
        devices = write_json(out.with_name(f"{out.name}.devices.json"), {"devices": devices})
    return partita("partition", model, "--devices", devices, "--out", out, "--json", *flags).json()
