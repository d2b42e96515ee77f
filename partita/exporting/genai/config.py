"""`genai_config.json`, in onnxruntime-genai's own names. It refuses a field that it doesn't know."""

from typing import Any

from partita.basics.records import Record

CONFIG_FILE = "genai_config.json"


class Stage(Record):
    """One session of the pipeline. What it gives is kept by name, also between steps, for any stage to read."""

    filename: str
    inputs: list[str]
    outputs: list[str]
    output_names_forwarder: dict[str, str] = {}
    """The outputs that are kept under another name."""
    run_on_prompt: bool = True
    """Whether it runs for several new tokens."""
    run_on_token_gen: bool = True
    """Whether it runs for one."""
    is_lm_head: bool = False
    """Whether it runs only after the last chunk of the new tokens."""
    session_options: dict[str, Any]


class SlidingWindow(Record):
    window_size: int
    slide_inputs: bool
    slide_key_value_cache: bool


class DecoderConfig(Record):
    session_options: dict[str, Any] = {"provider_options": []}
    """No provider is named here, so that genai keeps its tensors in the host's memory, where every stage can read."""
    num_hidden_layers: int
    num_key_value_heads: int | None = None
    head_size: int | None = None
    inputs: dict[str, str]
    outputs: dict[str, str]
    sliding_window: SlidingWindow | None = None
    pipeline: list[dict[str, Stage]]
    """One object, with the stages in order."""

    @property
    def stages(self) -> dict[str, Stage]:
        return self.pipeline[0]


class ModelConfig(Record):
    type: str = "decoder-pipeline"
    vocab_size: int
    context_length: int
    bos_token_id: int | None = None
    eos_token_id: list[int]
    pad_token_id: int
    decoder: DecoderConfig


class GenaiConfig(Record):
    model: ModelConfig
    search: dict[str, Any]

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"
