"""Loads one subgraph's file into a session. Everything that runs, compiles or profiles a piece loads it here."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from partita.basics.errors import InputError, PartitaError, RunError, listed, printable, quoted
from partita.bundles.bundle import Bundle
from partita.bundles.plan_file import damaged
from partita.execution.context_nodes import check_contained
from partita.execution.declined_nodes import declined_on
from partita.execution.limits.piece_room import check_room
from partita.execution.piece_bindings import Bindings
from partita.execution.piece_settings import PieceSettings
from partita.execution.provider_caches import with_own_cache
from partita.planning.plan import Plan, PlannedInstance, PlannedSubgraph
from partita.runtime.assignments import Assignment, assignment_of
from partita.runtime.cuda_arena import one_arena
from partita.runtime.device_values import IoBindingRunner
from partita.runtime.host_memory import MappedWeights
from partita.runtime.reference import SessionError
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import cause_of, open_session, shrinking_options
from partita.runtime.values import SessionRunner

if TYPE_CHECKING:
    from partita.modelgraph.onnx_model.editable_model import EditableModel

# A piece that has none of these operators needs no optimizer left out.
_MAY_BREAK_OPTIMIZERS = frozenset(
    {"DequantizeLinear", "Dropout", "Expand", "QuantizeLinear", "Shape", "Size", "Squeeze", "Transpose", "Unsqueeze"}
    | {"If", "Loop", "Scan", "SequenceMap"}
)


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
    """Takes and gives values in the order of the subgraph's indexes, or of its `bindings`. Its errors name it."""

    def __init__(
        self,
        number: int,
        subgraph: PlannedSubgraph,
        folder: Path,
        runtime: Runtime,
        settings: PieceSettings,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        bindings: Bindings | None = None,
        adjust: Callable[[Any], None] | None = None,
    ) -> None:
        """`adjust` may change the `SessionOptions` further, to compile or to profile."""
        self.number = number
        self._has_arena = settings.keeps_memory and runtime.is_cpu
        self._limited_by = settings.limited_by
        self._title = piece_title(number, subgraph)
        path = folder / str(subgraph.file)

        def adjust_all(options: Any) -> None:
            settings.adjust(options)
            weights.add_to(options)
            if adjust:
                adjust(options)

        try:
            weights = self._weights = MappedWeights(folder, _files_to_share(folder, subgraph, runtime, settings))
            if not runtime.is_cpu:
                check_contained(path, subgraph.data_files)
                runtime = with_own_cache(runtime, path, subgraph.data_files)
            session = self.session = _open(path, subgraph, runtime, settings, custom_ops, adjust_all)
        except InputError as error:
            raise InputError(error.code, f"Can't load {self._title}. {error}", error.field) from None
        except Exception as error:
            raise RunError("piece-load-failed", f"Can't load {self._title}: {load_fault(error)}") from None
        self._weights.drop_pages()
        self._inputs = subgraph.input_names
        unshared = {item.name for item in session.get_inputs()} ^ set(self._inputs)
        unshared |= set(subgraph.output_names) - {item.name for item in session.get_outputs()}
        if unshared:
            raise damaged("bundle", f"the plan and the file of {self._title} disagree about {listed(sorted(unshared))}")
        self._call: Callable[[dict[str, Any], Any], Sequence[Any]]
        if bindings and bindings.is_bound:
            self._call = IoBindingRunner(session, bindings.host_outputs, bindings.device_tensors)
            self._outputs = [*bindings.host_outputs, *bindings.device_tensors]
            self._positions = list(range(len(bindings.writes)))
        else:
            self._call = runner = SessionRunner(session, subgraph.output_names)
            self._outputs = runner.outputs
            positions = {name: position for position, name in enumerate(runner.outputs)}
            self._positions = [positions[name] for name in subgraph.output_names]
            if runtime.is_cpu and runtime.fuser != "none" and "DequantizeLinear" in _operators(subgraph):
                reopen = partial(_open, path, subgraph, runtime, settings, custom_ops, adjust_all)
                self._call = _safe_for_empty_inputs(runner, path, subgraph, reopen)
        assignment = Assignment((), ()) if runtime.is_cpu else assignment_of(session)
        self.uses_provider = bool(assignment.partitions)
        self.declined = declined_on(subgraph.device, runtime, assignment.declined, set(subgraph.nodes), number)

    def run(self, inputs: Sequence[Any], options: Any) -> list[Any]:
        feed = dict(zip(self._inputs, inputs, strict=True))
        if self._limited_by:
            check_room(self._limited_by, feed)
        try:
            made = self._call(feed, options)
        except PartitaError:
            raise
        except Exception as error:
            raise RunError("piece-failed", f"Running {self._title} failed: {cause_of(error)}") from None
        if self._limited_by:
            check_room(self._limited_by, feed | dict(zip(self._outputs, made, strict=True)))
        return [made[position] for position in self._positions]

    def run_and_shrink(self, inputs: Sequence[Any], options: Any) -> list[Any]:
        """Like `run`, but it copies the outputs out of its arena, which then frees its unused blocks."""
        if not self._has_arena:
            return self.run(inputs, options)
        made = [each.copy() if isinstance(each, np.ndarray) else each for each in self.run(inputs, options)]
        with suppress(RunError):
            self.run(inputs, shrinking_options())
        return made


def load_pieces(
    instance: PlannedInstance,
    subgraphs: Mapping[int, PlannedSubgraph],
    folder: Path,
    runtime: Runtime,
    settings: Sequence[PieceSettings],
    custom_ops: Sequence[str | os.PathLike[str]],
    bindings: Mapping[int, Bindings],
) -> dict[int, LoadedPiece]:
    """One instance's pieces, which share an arena on CUDA. They are by number, as `settings` and `bindings` are."""
    with one_arena(runtime, instance.max_memory_bytes) as adjust:
        return {
            number: LoadedPiece(number, each, folder, runtime, settings[number], custom_ops, bindings[number], adjust)
            for number, each in subgraphs.items()
        }


def _files_to_share(folder: Path, subgraph: PlannedSubgraph, runtime: Runtime, settings: PieceSettings) -> list[str]:
    """The data files to read through the process's one mapping. An edited copy knows linked ones by other names."""
    is_linked = any((folder / name).is_symlink() for name in subgraph.data_files)
    return subgraph.data_files if settings.shares_weights and runtime.is_cpu and not is_linked else []


def _open(
    path: Path,
    subgraph: PlannedSubgraph,
    runtime: Runtime,
    settings: PieceSettings,
    custom_ops: Sequence[str | os.PathLike[str]],
    adjust: Callable[[Any], None],
    left_out: Collection[str] = (),
) -> Any:
    """Opens the file itself where it can. Seeds, links, repeated node names and wrong inference need an edited copy."""
    disabled = [*left_out, *(settings.slow_fusions if runtime.is_cpu and runtime.fuser == "default" else ())]
    model = _editable(path) if settings.is_seeded else None
    is_edited = model is not None and bool(model.seed())
    if not is_edited and not any((path.parent / name).is_symlink() for name in subgraph.data_files):
        faulty = [] if runtime.fuser == "none" else _faulty_optimizers(path, subgraph)
        try:
            return open_session(path, runtime, custom_ops, adjust, disabled_optimizers=disabled + faulty)
        except Exception as error:
            if "two nodes with same node name" not in str(error) and not _is_misinferred(error, runtime):
                raise
    model = model or _editable(path)
    try:
        return model.open(runtime, custom_ops, adjust, disabled_optimizers=disabled)
    except Exception as error:
        if not _is_misinferred(error, runtime):
            raise
    model.hide_sizes()
    return model.open(runtime, custom_ops, adjust, disabled_optimizers=disabled)


def _is_misinferred(error: Exception, runtime: Runtime) -> bool:
    """Whether onnxruntime refused the sizes that it inferred. It knows more of a piece's than of the whole model's."""
    return runtime.is_cpu and "[ShapeInferenceError]" in str(error)


def _safe_for_empty_inputs(
    runner: SessionRunner, path: Path, subgraph: PlannedSubgraph, reopen: Callable[[Collection[str]], Any]
) -> Callable[[dict[str, Any], Any], Sequence[Any]]:
    """Runs a quantized piece. An empty input that its fused kernels would get wrong opens a session without them."""

    @cache
    def runner_without(optimizers: frozenset[str]) -> SessionRunner:
        return SessionRunner(reopen(optimizers), subgraph.output_names) if optimizers else runner

    @cache
    def runner_for(empty: tuple[str, ...]) -> SessionRunner:
        needed = frozenset(_faulty_optimizers(path, subgraph, empty))
        return runner_without(needed.difference(_faulty_optimizers(path, subgraph)))

    def run(feed: dict[str, Any], options: Any) -> Sequence[Any]:
        empty = tuple(name for name, value in feed.items() if getattr(value, "size", 1) == 0)
        return (runner_for(empty) if empty else runner)(feed, options)

    return run


def _editable(path: Path) -> "EditableModel":
    # Most pieces load without importing onnx.
    from partita.modelgraph.onnx_model.editable_model import EditableModel

    try:
        return EditableModel(path)
    except InputError as error:
        raise SessionError(str(error)) from None


def _operators(subgraph: PlannedSubgraph) -> set[str]:
    """The piece's operators, without their domains."""
    return {op.rpartition(":")[2] for op in subgraph.ops}


def _faulty_optimizers(path: Path, subgraph: PlannedSubgraph, empty_inputs: Collection[str] = ()) -> list[str]:
    """Only a piece whose operators may break an optimizer is read for this, and without its weights."""
    if _MAY_BREAK_OPTIMIZERS.isdisjoint(_operators(subgraph)):
        return []
    from partita.modelgraph.onnx_model.faulty_optimizers import faulty_optimizers
    from partita.modelgraph.onnx_model.files.model_parser import load

    try:
        return faulty_optimizers(load(path, follow_links=True)[0], empty_inputs)
    except InputError:
        # onnxruntime will say what is wrong with the file.
        return []


def load_fault(error: Exception) -> str:
    unknown_operator = "is not a registered function/op" in str(error)
    return cause_of(error) + (" Give the operator's library with --custom-ops." if unknown_operator else "")
