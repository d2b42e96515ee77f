"""Opens an exported model as an app does: with the settings of its session file, and no others."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from partita.basics.errors import PartitaError, RunError
from partita.execution.loaded_piece import load_fault
from partita.exporting.session_file import SessionFile
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.runtime.sessions import add_custom_ops, open_stock_session


class LoadError(RunError):
    """onnxruntime refused the exported model."""


def open_as_app(model: Path | EditableModel, settings: SessionFile, custom_ops: Sequence[Path]) -> Any:
    """An `InferenceSession` that records its assignment."""
    point_to_data: Callable[[Any], None] | None = None if isinstance(model, Path) else model.point_to_data

    def adjust(options: Any) -> None:
        options.intra_op_num_threads = settings.intra_op_num_threads
        for key, value in settings.session_config.items():
            options.add_session_config_entry(key, value)
        add_custom_ops(options, custom_ops)
        if point_to_data:
            point_to_data(options)

    source = model if isinstance(model, Path) else model.proto.SerializeToString()
    providers = {each.name: each.options for each in settings.providers}
    level = settings.graph_optimization_level
    try:
        return open_stock_session(source, providers, "none" if level == "disabled" else level, adjust)
    except (MemoryError, PartitaError):
        raise
    except Exception as error:  # onnxruntime's errors share no narrower class.
        message = f"onnxruntime can't load the joined model: {load_fault(error)} {PIECES_ADVICE}"
        raise LoadError("export-failed", message, "bundle") from None


PIECES_ADVICE = "Nothing was written. Ship the bundle instead, and run its pieces as examples/cpp does."
