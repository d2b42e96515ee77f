"""`NAME.session.json`, which holds all that an app must set to run an exported model as it was planned."""

from typing import Any, Literal

from partita.basics.records import Record
from partita.modelgraph.fixed_cache import FixedCache
from partita.planning.plan import CompiledFor

SESSION_SUFFIX = ".session.json"

OptimizationLevel = Literal["disabled", "basic", "extended", "all"]


class SessionProvider(Record):
    name: str
    """onnxruntime's name for it, such as `QNNExecutionProvider`."""
    options: dict[str, str] = {}
    compiled_for: CompiledFor | None = None
    """What its EPContext nodes were compiled with, and for which chip."""


class SessionModel(Record):
    file: str
    variant: str = ""
    dims: dict[str, int] = {}
    """The sizes that the variant takes."""
    data_files: list[str] = []
    """The weights and compiled binaries that must be beside `file`."""


class SessionState(Record):
    """An input that the app carries from one step to the next."""

    input: str
    output: str | None
    """The output to feed as this input at the next step. Null if the input stays, or is part of `cache`."""
    growing_axes: list[int] = []
    """It starts with size 0 along these. Without any, it starts as zeros."""


class SessionFile(Record):
    providers: list[SessionProvider]
    """In the order in which to add them. onnxruntime adds the CPU by itself."""
    session_config: dict[str, str] = {}
    """The session's configuration entries."""
    graph_optimization_level: OptimizationLevel = "all"
    intra_op_num_threads: int = 0
    """0 leaves the number to onnxruntime."""
    min_onnxruntime: str
    """An older onnxruntime may fail to load the model, or ignore its placement."""
    models: list[SessionModel]
    """One for each variant. Each needs a session of its own, with the same settings."""
    state: list[SessionState] = []
    cache: FixedCache | None = None
    """How to feed a fixed cache."""
    fixed_values: dict[str, Any] = {}
    """Inputs of the original model whose value is built in. They can't be fed."""
    custom_op_domains: list[str] = []
    """The domains of the operators whose library the app must register."""
    sha256: dict[str, str] = {}
    """By file name."""

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"
