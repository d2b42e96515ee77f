"""Reads what a graph doesn't tell from the folder in which a model was saved: its tokens, context and tokenizer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from partita.basics.errors import InputError, quoted
from partita.basics.records import Record
from partita.basics.text_files import decode, parse_json, read_bytes
from partita.basics.validation import validated
from partita.exporting.genai.config import CONFIG_FILE
from partita.exporting.genai.decoder import Decoder

_FIELD = "model_dir"
# The largest tokenizers have about 35 MB.
_MAX_FILE_BYTES = 2**27
_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_OPTIONAL_FILES = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length", "context_length")
_SAVE = "Give the folder that the model's exporter wrote, or one that save_pretrained wrote for model and tokenizer."

_Count = Annotated[int, Field(ge=1, lt=2**31)]


def _named(*keys: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*keys))


class Settings(Record):
    """The fields of Transformers' config.json and generation_config.json that matter here, under their usual names."""

    vocab_size: _Count
    eos_token_id: int | Annotated[list[int], Field(min_length=1)]
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    context_length: _Count | None = _named(*_CONTEXT_KEYS)
    layers: _Count | None = _named("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    hidden_size: _Count | None = _named("hidden_size", "n_embd", "d_model")
    query_heads: _Count | None = _named("num_attention_heads", "n_head", "n_heads")
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = _named("head_dim", "head_size")
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def eos_tokens(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]

    @property
    def pad_token(self) -> int:
        """genai needs one, to fill the finished rows of a batch. Some models have none, or -1."""
        if self.pad_token_id is not None and 0 <= self.pad_token_id < self.vocab_size:
            return self.pad_token_id
        return self.eos_tokens[0]

    @property
    def head_size(self) -> int | None:
        if self.head_dim or not (self.hidden_size and self.query_heads):
            return self.head_dim
        return self.hidden_size // self.query_heads

    @property
    def search(self) -> dict[str, Any]:
        names = {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty"}
        return self.model_dump(include=names, exclude_none=True)


@dataclass(frozen=True)
class ModelDir:
    settings: Settings
    tokenizer_files: dict[str, str]
    """Each one's text, by its name."""


def read_model_dir(folder: Path, decoder: Decoder) -> ModelDir:
    """Refuses a folder that lacks a file, or that is of another model than `decoder`."""
    try:
        return _read(folder, decoder)
    except InputError as error:
        raise InputError(error.code, str(error), _FIELD) from None


def _read(folder: Path, decoder: Decoder) -> ModelDir:
    if not folder.is_dir():
        raise _bad(f"--model-dir {quoted(str(folder))} is not a folder. {_SAVE}")
    fields = _model_fields(folder)
    settings = validated(Settings, fields, "model-dir", f"The model's configuration in {quoted(str(folder))}")
    files = {name: _text(folder / name) for name in _OPTIONAL_FILES if (folder / name).exists()}
    files[_TOKENIZER] = _text(folder / _TOKENIZER)
    tokens = _token_count(_parsed(files[_TOKENIZER], _TOKENIZER))
    # Transformers records where it read the tokenizer from.
    options = _object(folder / _TOKENIZER_CONFIG)
    options = {key: value for key, value in options.items() if not key.endswith(("_file", "_path"))}
    files[_TOKENIZER_CONFIG] = json.dumps(options, indent=2, ensure_ascii=False) + "\n"
    if difference := _difference(settings, tokens, decoder):
        raise _bad(f"{quoted(str(folder))} is of another model than the bundle: {difference}. {_SAVE}")
    return ModelDir(settings, files)


def _model_fields(folder: Path) -> dict[str, Any]:
    """The fields that are set. Those of a later source win, as generation_config.json's do in Transformers."""
    # genai's own builder writes its file in place of config.json.
    if (folder / CONFIG_FILE).exists() and not (folder / "config.json").exists():
        config = _object(folder / CONFIG_FILE)
        model = _part(config, "model")
        sources = [_part(config, "search"), model, _part(model, "decoder")]
    else:
        config = _object(folder / "config.json")
        sources = [_part(config, "text_config"), config]
        if (folder / "generation_config.json").exists():
            sources.append(_object(folder / "generation_config.json"))
    return {key: value for source in sources for key, value in source.items() if value is not None}


def _part(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    part = parent.get(key)
    return part if isinstance(part, dict) else {}


def _token_count(tokenizer: Mapping[str, Any]) -> int:
    """The size of its own vocabulary. Added tokens are left out, since some models have no row for them."""
    vocabulary = _part(tokenizer, "model").get("vocab")
    if not vocabulary or not isinstance(vocabulary, dict | list):
        raise _bad(f"{_TOKENIZER} has no vocabulary. {_SAVE}")
    return len(vocabulary)


def _difference(settings: Settings, tokens: int, decoder: Decoder) -> str | None:
    """How the folder's model differs from the decoder, if it can be seen to."""
    vocabulary, layers = decoder.vocabulary or settings.vocab_size, len(decoder.cache) // 2
    if settings.vocab_size != vocabulary:
        return f"its vocab_size is {settings.vocab_size:,}, and the bundle's logits have {vocabulary:,} entries"
    # A model's table is padded to a round size, and has rows for the added tokens.
    if not vocabulary // 2 <= tokens <= vocabulary:
        return f"its tokenizer has {tokens:,} tokens, and the bundle's logits have {vocabulary:,} entries"
    if outside := [token for token in settings.eos_tokens if not 0 <= token < vocabulary]:
        return f"its eos_token_id {outside[0]} is not among the {vocabulary:,} tokens"
    if settings.layers not in (None, layers):
        return f"it has {settings.layers} layers, and the bundle has a key and a value for {layers}"
    return None


def _text(path: Path) -> str:
    if not path.is_file():
        raise _bad(f"{quoted(str(path.parent))} has no {path.name}. {_SAVE}")
    return decode(read_bytes(path, path.name, _MAX_FILE_BYTES), path.name)


def _object(path: Path) -> dict[str, Any]:
    return _parsed(_text(path), path.name)


def _parsed(text: str, name: str) -> dict[str, Any]:
    if text.startswith("version https://git-lfs"):
        raise _bad(f"{name} is only a pointer of Git LFS. Run `git lfs pull` in --model-dir.")
    value = parse_json(text, name)
    if not isinstance(value, dict):
        raise _bad(f"{name} should hold a JSON object. {_SAVE}")
    return value


def _bad(message: str) -> InputError:
    return InputError("bad-model-dir", message, _FIELD)
