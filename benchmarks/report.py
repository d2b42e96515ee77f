"""How long a report takes to write, to open in Chromium and to search, beside the report of a 7-node example.

python -m benchmarks.report [MODEL...] [--rounds N]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.real_models import devices_by_name, download
from partita.api.examples import example_bytes
from tests.support.browser import chromium, opened
from tests.support.command import partita, partition

# From the start of navigation to the first frame after the report's script has run.
OPEN = """() => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"""
# The slowest key of a phrase, up to the frame that shows its rows.
SEARCH = """async (phrase) => {
  const search = document.getElementById("search");
  search.focus();
  let slowest = 0;
  for (const key of phrase) {
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const began = performance.now();
    search.value += key;
    search.dispatchEvent(new Event("input"));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    slowest = Math.max(slowest, performance.now() - began);
  }
  return slowest;
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "piper"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        example = Path(scratch, "example.onnx")
        example.write_bytes(example_bytes("two-branches.onnx"))
        baseline = None
        for name, model in {"example": example, **{name: download(name) for name in arguments.models}}.items():
            bundle, report = Path(scratch, name), Path(scratch, f"{name}.html")
            plan = partition(model, devices_by_name(), bundle)
            began = time.perf_counter()
            assert partita("report", bundle, "--out", report).status == 0
            writing = time.perf_counter() - began
            rounds = []
            for _ in range(arguments.rounds):
                with opened(browser, report.as_uri()) as tab:
                    rounds.append((tab.evaluate(OPEN), tab.evaluate(SEARCH, "enc conv")))
            opening, search = map(statistics.median, zip(*rounds, strict=True))
            baseline = baseline or (opening, search)
            print(
                f"{name}: {len(plan['subgraphs'])} subgraphs, {report.stat().st_size / 1e3:.0f} kB, written in "
                f"{writing:.1f} s; opens in {opening:.0f} ms ({opening / baseline[0]:.1f}x); "
                f"slowest key {search:.0f} ms ({search / baseline[1]:.1f}x)"
            )


if __name__ == "__main__":
    main()
