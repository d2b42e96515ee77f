"""Finds the piece at fault, once a bundle has failed.

Each piece is run by itself, on the whole model's own tensors. An error then shows in the piece that makes it, however
small it is there, and in no piece after it. That takes one run of each piece, with one loaded at a time.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from enum import IntEnum, auto
from functools import partial
from typing import Any

import numpy as np

from partita.basics.errors import PartitaError, quoted
from partita.basics.progress import Progress
from partita.bundles.bundle import Bundle
from partita.execution.engine import EngineOptions
from partita.execution.executor import Executor
from partita.execution.loaded_piece import piece_title
from partita.execution.verification.criteria import GATES_BY_PRECISION, Criteria
from partita.execution.verification.result import PLAN_AGAIN, Culprit
from partita.execution.verification.single_piece import single_piece_plan
from partita.planning.plan import PlannedSubgraph
from partita.runtime.comparison.differences import ValueDifference
from partita.runtime.value_text import form_of

_AMPLIFIED = "Given the whole model's own tensors, each piece is within tolerance: the model amplifies small errors."
_ADDS_UP = f"Given the whole model's own tensors, each piece is within tolerance. {PLAN_AGAIN}"
_LOWEST_FLOAT16 = -65504


class _Evidence(IntEnum):
    """What speaks against a piece, from the strongest to the weakest."""

    ALTERED_AND_WRONG = auto()
    ALTERED_AND_INEXACT = auto()
    FAR_OFF = auto()
    """More than float16 or an optimized kernel would explain."""
    WRONG = auto()
    ALTERED = auto()
    INEXACT = auto()


def find_culprit(
    bundle: Bundle,
    options: EngineOptions,
    feed: Mapping[str, Any],
    reference: Mapping[str, Any],
    criteria: Criteria,
    changed_files: Collection[str],
    progress: Progress,
) -> Culprit | None:
    """The first piece under the strongest evidence.

    `reference` has the whole model's tensors by name. For one that it lacks, such as a tensor that a rewrite made, the
    search goes on with what the piece gave.
    """
    subgraphs = bundle.plan.subgraphs
    values = {-position - 1: feed[name] for position, name in enumerate(bundle.plan.inputs)}
    readers = Counter(index for subgraph in subgraphs for index in subgraph.input_indexes)
    suspects: dict[_Evidence, Culprit] = {}
    has_providers = not all(runtime.is_cpu for runtime in options.runtimes.values())
    for number, subgraph in enumerate(subgraphs):
        progress("finding the cause", number / len(subgraphs))
        inputs = {name: values[index] for name, index in zip(subgraph.input_names, subgraph.input_indexes, strict=True)}
        blamed = partial(Culprit, subgraph=number, file=subgraph.file, device=subgraph.device, inputs=inputs)
        try:
            made = _run_alone(bundle, number, options, inputs)
        except PartitaError as error:
            message = str(error).replace(piece_title(0, subgraph), piece_title(number, subgraph))
            suspects.setdefault(_Evidence.FAR_OFF, blamed(message=message))
            break
        expected = {name: reference[name] for name in made if name in reference}
        got = made if options.runtimes[subgraph.device].is_cpu else _with_masks_of(expected, made)
        differences = {name: criteria.compare(name, got[name], value) for name, value in expected.items()}
        if found := _evidence(number, subgraph, differences, changed_files, _ADDS_UP if has_providers else _AMPLIFIED):
            evidence, fields = found
            suspects.setdefault(evidence, blamed(expected=expected, **fields))
        for name, index in zip(subgraph.output_names, subgraph.output_indexes, strict=True):
            if index >= 0:
                values[index] = expected.get(name, made[name])
        readers.subtract(subgraph.input_indexes)
        values = {index: value for index, value in values.items() if readers[index]}
    return suspects[min(suspects)] if suspects else None


def _run_alone(bundle: Bundle, number: int, options: EngineOptions, inputs: Mapping[str, Any]) -> dict[str, Any]:
    device = bundle.plan.subgraphs[number].device
    alone = Bundle(bundle.folder, single_piece_plan(bundle.plan, number))
    with Executor(alone, replace(options, runtimes={device: options.runtimes[device]})) as executor:
        return executor.run(inputs)


def _with_masks_of(expected: Mapping[str, Any], made: Mapping[str, Any]) -> dict[str, Any]:
    """Takes a device's lowest float for the model's, since either hides an element from a softmax."""
    got = dict(made)
    for name, wanted in expected.items():
        if isinstance(wanted, np.ndarray) and wanted.dtype == np.float32 and form_of(made[name]) == form_of(wanted):
            got[name] = np.where(np.maximum(wanted, made[name]) <= _LOWEST_FLOAT16, wanted, made[name])
    return got


def _is_far_off(difference: ValueDifference) -> bool:
    return difference.similarity is None or bool(GATES_BY_PRECISION["float16"].failed_by(difference))


def _evidence(
    number: int,
    subgraph: PlannedSubgraph,
    differences: Mapping[str, ValueDifference],
    changed_files: Collection[str],
    if_inexact: str,
) -> tuple[_Evidence, dict[str, Any]] | None:
    """What speaks against a piece that ran, with the fields of `Culprit` that say so."""
    title = piece_title(number, subgraph)
    wrong = [name for name, difference in differences.items() if not difference.passed]
    far_off = [name for name in wrong if _is_far_off(differences[name])]
    inexact = [name for name, difference in differences.items() if difference.max_error]
    altered = [name for name in (str(subgraph.file), *subgraph.data_files) if name in changed_files]
    if wrong or inexact:
        name = (far_off or wrong or inexact)[0]
        message = f"The first difference is in {title}, at the tensor {quoted(name)}: {differences[name]}."
        if altered:
            evidence = _Evidence.ALTERED_AND_WRONG if wrong else _Evidence.ALTERED_AND_INEXACT
        elif wrong:
            evidence = _Evidence.FAR_OFF if far_off else _Evidence.WRONG
        else:
            evidence, message = _Evidence.INEXACT, f"{message} {if_inexact}"
        return evidence, {"message": message, "tensor": name, "max_error": differences[name].max_error}
    if altered:
        message = f"These inputs show no difference in {title}, but its file {quoted(altered[0])} was changed."
        return _Evidence.ALTERED, {"message": message}
    return None
