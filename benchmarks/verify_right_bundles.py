"""How often `verify` fails a right bundle: random models under random devices and flags, with made-up inputs.

python -m benchmarks.verify_right_bundles [--seeds 0:2200] [--log FILE]
python -m benchmarks.verify_right_bundles --show SEED

The log has a line for each seed, and a second run with the same log goes on where the first one stopped.
"""

import sys
import tempfile
from collections import Counter
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import onnx

import partita
from benchmarks.differential import drawn_cases, entries_from_flags, note
from tests.support.differential.cases import Case, draw_case, unwritten_tensors

_MOST_SECONDS = 20
_QUANTIZED = ("uantize", "QLinear", "QGemm", "Integer", "MatMulNBits")


def partitioned(case: Case | None, bundle: Path) -> bool:
    try:
        return bool(case and partita.partition(case.model, case.devices, out=bundle, **case.options))
    except partita.PartitaError:
        return False


def outcome_of(case: Case, bundle: Path) -> tuple[str, str]:
    """The kind of verdict, and its text. Where `verify` can make up no inputs, it gets real ones, as it asks."""
    try:
        result, passed = partita.verify(bundle, case.model), "passed"
    except partita.PartitaError as error:
        if error.code != "inputs-needed":
            raise
        result, passed = partita.verify(bundle, case.model, case.runs[0][0]), "passed, once it was given inputs"
    if result.ok:
        return passed, ""
    if unwritten_tensors(case.model, case.runs[0][0]):
        return "the model's own result is undefined", result.text()
    return "nothing was shown" if result.not_shown else "failed", result.text()


def work(seeds: list[int], log: Path, seed_now: Synchronized, is_checking: Synchronized) -> None:
    for seed, case in drawn_cases(seeds, _MOST_SECONDS, seed_now, is_checking):
        with tempfile.TemporaryDirectory() as scratch:
            if not partitioned(case, Path(scratch, "bundle")):
                note(log, seed, "not valid")
                continue
            is_checking.value = True
            try:
                outcome, text = outcome_of(case, Path(scratch, "bundle"))
            except Exception as error:
                outcome, text = "failed", f"{type(error).__name__}: {error}"
        is_half = any(each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for each in case.model.graph.input)
        is_quantized = any(word in op for op in case.ops for word in _QUANTIZED)
        note(log, seed, outcome, error=text, float16=is_half, quantized=is_quantized)


def show(seed: int) -> None:
    case = draw_case(seed)
    print(onnx.printer.to_text(case.model), case.devices, case.options, sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        if partitioned(case, Path(scratch, "bundle")):
            print(outcome_of(case, Path(scratch, "bundle"))[1])


def main() -> int:
    entries = entries_from_flags(__doc__, "0:2200", work, show)
    entries = [entry for entry in entries if "float16" in entry or entry["outcome"] == "failed"]
    wrong = [entry for entry in entries if entry["outcome"] == "failed"]
    for entry in wrong:
        print(f"seed {entry['seed']}: {entry['error']}")
    halves, quantized = (sum(entry.get(kind, False) for entry in entries) for kind in ("float16", "quantized"))
    print(f"{len(entries):,} bundles, {halves:,} with float16 inputs and {quantized:,} with quantized operators.")
    for outcome, count in Counter(entry["outcome"] for entry in entries).most_common():
        print(f"  {outcome}: {count:,}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
