"""Runs a written pipeline on onnxruntime alone, by the rules of onnxruntime-genai, which may not be installed."""

from collections.abc import Iterator, Mapping
from math import ceil
from pathlib import Path
from typing import Any

from partita.basics.errors import listed
from partita.exporting.genai.config import DecoderConfig, Stage
from partita.exporting.genai.session_options import LEVELS, NO_FALLBACK
from partita.runtime.assignments import assignment_of
from partita.runtime.reference import ReferenceModel, SessionError
from partita.runtime.sessions import open_stock_session


class Pipeline:
    """Its methods raise `SessionError` where genai would fail."""

    def __init__(self, folder: Path, config: DecoderConfig) -> None:
        self._window = config.sliding_window and config.sliding_window.window_size
        self._stages = [(stage, _opened(folder, stage)) for stage in config.stages.values()]

    def step(self, feed: Mapping[str, Any], new: int, managed: set[str], kept: dict[str, Any]) -> dict[str, Any]:
        """The `managed` outputs for `new` tokens. `kept` has earlier steps' other outputs, and gets this one's."""
        outputs = {}
        for stage, model in self._runs(new):
            known = {**kept, **feed}
            for name, value in model.run({name: known[name] for name in stage.inputs if name in known}).items():
                if name in managed:
                    outputs[name] = value
                else:
                    kept[stage.output_names_forwarder.get(name, name)] = value
        return outputs

    def _runs(self, new: int) -> Iterator[tuple[Stage, ReferenceModel]]:
        for chunks_left in reversed(range(ceil(new / (self._window or new)))):
            for stage, model in self._stages:
                is_due = stage.run_on_prompt if new > 1 else stage.run_on_token_gen
                if is_due and not (stage.is_lm_head and chunks_left):
                    yield stage, model


def _opened(folder: Path, stage: Stage) -> ReferenceModel:
    entries = dict(stage.session_options)
    providers = {name: options for each in entries.pop("provider_options") for name, options in each.items()}
    threads, level = entries.pop("intra_op_num_threads", 0), entries.pop("graph_optimization_level", LEVELS["all"])
    forbids_cpu = entries.pop(NO_FALLBACK, "0") == "1"

    def adjust(options: Any) -> None:
        options.intra_op_num_threads = threads
        for key, value in entries.items():
            options.add_session_config_entry(key, value)

    def session() -> Any:
        fuser = next(name for name, spelled in LEVELS.items() if spelled == level)
        opened = open_stock_session(folder / stage.filename, providers, fuser, adjust)
        if forbids_cpu and (declined := assignment_of(opened).declined):
            raise SessionError(f"The CPU would run {listed([node.name for node in declined])} of {stage.filename}.")
        return opened

    return ReferenceModel(session)
