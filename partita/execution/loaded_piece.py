"""One subgraph's file, loaded."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, PartitaError, RunError, listed, printable, quoted
from partita.bundles.bundle import Bundle
from partita.bundles.plan_file import damaged
from partita.execution.context_nodes import check_contained
from partita.execution.declined_nodes import declined_on
from partita.execution.residence import Wiring
from partita.planning.plan import Plan, PlannedSubgraph
from partita.runtime.assignments import Assignment, assignment_of
from partita.runtime.device_values import BoundCaller
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import cause_of, open_session
from partita.runtime.values import Caller


def piece_title(number: int, subgraph: PlannedSubgraph) -> str:
    return f"subgraph {number} ({printable(subgraph.file or '')}) on {quoted(subgraph.device)}"


def check_runnable(plan: Plan) -> None:
    if any(subgraph.file is None for subgraph in plan.all_subgraphs):
        message = "This plan is of a JSON graph, which has no pieces to run. Partition an ONNX model."
        raise InputError("not-runnable", message, "bundle")


def check_unchanged(bundle: Bundle) -> None:
    """Refuses a bundle with an altered piece, which could run and give a wrong result."""
    changed = bundle.changed_files()
    for number, subgraph in enumerate(bundle.plan.all_subgraphs):
        for name in (str(subgraph.file), *subgraph.data_files):
            if name in changed:
                message = (
                    f"The bundle is damaged: {quoted(name)}, which {piece_title(number, subgraph)} needs, has changed "
                    "since it was written. Copy it again. If you meant to change it, update sha256 in plan.json."
                )
                raise InputError("damaged-bundle", message, "bundle")


class LoadedPiece:
    """Takes and gives values in the order of the subgraph's indexes, or its wiring's. Its errors name it."""

    def __init__(
        self,
        number: int,
        subgraph: PlannedSubgraph,
        model: Path | bytes,
        runtime: Runtime,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        adjust: Callable[[Any], None] | None = None,
        wiring: Wiring | None = None,
        slow_fusions: Sequence[str] = (),
    ) -> None:
        self.number = number
        self._title = piece_title(number, subgraph)
        try:
            if isinstance(model, Path) and not runtime.is_cpu:
                check_contained(model, subgraph.data_files)
            session = _opened(model, subgraph.data_files, runtime, custom_ops, adjust, slow_fusions=slow_fusions)
        except InputError as error:
            raise InputError(error.code, f"Can't load {self._title}. {error}", error.field) from None
        except Exception as error:
            raise RunError("piece-load-failed", f"Can't load {self._title}: {load_fault(error)}") from None
        self._inputs = subgraph.input_names
        strange = {item.name for item in session.get_inputs()} ^ set(self._inputs)
        strange |= set(subgraph.output_names) - {item.name for item in session.get_outputs()}
        if strange:
            raise damaged("bundle", f"the plan and the file of {self._title} disagree about {listed(sorted(strange))}")
        self._call: Callable[[dict[str, Any], Any], Sequence[Any]]
        if wiring and wiring.is_bound:
            self._call = BoundCaller(session, wiring.fetched, wiring.kept)
            self._positions = list(range(len(wiring.writes)))
        else:
            self._call = caller = Caller(session, subgraph.output_names)
            positions = {name: position for position, name in enumerate(caller.outputs)}
            self._positions = [positions[name] for name in subgraph.output_names]
        assignment = Assignment((), ()) if runtime.is_cpu else assignment_of(session)
        self.uses_provider = bool(assignment.partitions)
        self.declined = declined_on(subgraph.device, runtime, assignment.declined, set(subgraph.nodes), number)

    def run(self, inputs: Sequence[Any], options: Any) -> list[Any]:
        try:
            made = self._call(dict(zip(self._inputs, inputs, strict=True)), options)
        except PartitaError:
            raise
        except Exception as error:
            raise RunError("piece-failed", f"Running {self._title} failed: {cause_of(error)}") from None
        return [made[position] for position in self._positions]


def _opened(model: Path | bytes, data_files: Sequence[str], *settings: Any, **named: Any) -> Any:
    """Straight from the file, unless onnxruntime would refuse its linked data or the node names in its bodies."""
    if isinstance(model, bytes):
        return open_session(model, *settings, **named)
    if not any((model.parent / name).is_symlink() for name in data_files):
        try:
            return open_session(model, *settings, **named)
        except Exception as error:
            if "two nodes with same node name" not in str(error):
                raise
    from partita.execution.editable_model import EditableModel

    return EditableModel(model).open(*settings, **named)


def load_fault(error: Exception) -> str:
    unknown_operator = "is not a registered function/op" in str(error)
    return cause_of(error) + (" Give the operator's library with --custom-ops." if unknown_operator else "")
