"""Arranges a bundle's pieces as the stages of a pipeline."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from onnx import ModelProto, helper

from partita.basics.errors import InputError
from partita.execution.piece_settings import piece_settings
from partita.exporting.genai import adapters
from partita.exporting.genai.config import DecoderConfig, GenaiConfig, ModelConfig, SlidingWindow, Stage
from partita.exporting.genai.decoder import Decoder, GrowingCache, most_tokens
from partita.exporting.genai.model_dir import Settings
from partita.exporting.genai.session_options import piece_options
from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.onnx_model.faulty_optimizers import faulty_optimizers
from partita.planning.plan import Plan
from partita.runtime.runtime_settings import Runtime


@dataclass(frozen=True)
class StageModel:
    stage: Stage
    model: ModelProto

    def changed(self, **fields: Any) -> "StageModel":
        return StageModel(self.stage.model_copy(update=fields), self.model)


@dataclass(frozen=True)
class Sizes:
    """What genai must be told, from the graph where it tells, and else from the model's folder."""

    context_length: int
    heads: int | None = None
    head_size: int | None = None


def sizes_of(plan: Plan, decoder: Decoder, growing: GrowingCache | None, settings: Settings) -> Sizes:
    lengths = [each for each in (most_tokens(plan, decoder), settings.context_length) if each]
    context_length = _known(min(lengths, default=None), "max_position_embeddings")
    if not growing:
        return Sizes(context_length)
    heads = _known(growing.heads or settings.num_key_value_heads or settings.query_heads, "num_key_value_heads")
    return Sizes(context_length, heads, _known(growing.head_size or settings.head_size, "head_dim"))


def _known(size: int | None, key: str) -> int:
    if size is None:
        message = f"Neither the graph nor --model-dir tells the model's {key}. Add that field to its config.json."
        raise InputError("bad-model-dir", message, "model_dir")
    return size


def piece_stages(
    plan: Plan, models: Mapping[str, ModelProto], runtimes: Mapping[str, Runtime], with_declined: Collection[int | None]
) -> list[StageModel]:
    """A stage for each of `plan.all_subgraphs`. `with_declined` numbers those in which the CPU has nodes."""
    starts_empty = [each.input for each in plan.state if each.growing_axes]
    stages = []
    for number, (subgraph, settings) in enumerate(zip(plan.all_subgraphs, piece_settings(plan), strict=True)):
        model, runtime = models[str(subgraph.file)], runtimes[subgraph.device]
        faulty = [] if runtime.fuser == "none" else faulty_optimizers(model, starts_empty)
        stage = Stage(
            filename=str(subgraph.file),
            inputs=list(dict.fromkeys(subgraph.input_names)),
            outputs=list(dict.fromkeys(subgraph.output_names)),
            session_options=piece_options(runtime, settings, faulty, number in with_declined),
        )
        stages.append(StageModel(stage, model))
    return stages


def with_growing_cache(plan: Plan, decoder: Decoder, pieces: list[StageModel]) -> list[StageModel]:
    """The pieces, each with a copy of any output that both genai and a later piece read.

    genai takes the logits and the new cache into buffers of its own, and hands those to no stage.
    """
    managed = {decoder.logits.name, *(each.output for each in plan.state)}
    passed = {each.name for each in plan.tensors if each.role == "internal"} & managed
    return [_with_copies(piece, [name for name in piece.stage.outputs if name in passed]) for piece in pieces]


def _with_copies(piece: StageModel, names: list[str]) -> StageModel:
    graph, copies = piece.model.graph, {f"{name}/passed": name for name in names}
    declared = {value.name: value.type for value in graph.output}
    for copy, name in copies.items():
        graph.node.append(helper.make_node("Identity", [name], [copy], copy))
        graph.output.append(helper.make_value_info(copy, declared[name]))
    return piece.changed(outputs=[*piece.stage.outputs, *copies], output_names_forwarder=copies)


def with_fixed_cache(
    plan: Plan, cache: FixedCache, decoder: Decoder, pieces: list[StageModel], vocabulary: int
) -> list[StageModel]:
    """Each variant's pieces, between the stages that feed them and those that take their outputs."""
    return [
        _adapter_stage(adapters.chunk_inputs(plan, cache, decoder, prompt_chunk(plan, cache))),
        *_by_width(plan, cache, pieces),
        _adapter_stage(adapters.new_rows(plan, cache)),
        _adapter_stage(adapters.last_logits(cache, decoder, vocabulary)).changed(is_lm_head=True),
    ]


def prompt_chunk(plan: Plan, cache: FixedCache) -> int:
    return max(each.dims[cache.dimension] for each in plan.variants)


def _by_width(plan: Plan, cache: FixedCache, pieces: list[StageModel]) -> Iterator[StageModel]:
    widths = [each.dims[cache.dimension] for each in plan.variants for _ in each.subgraphs]
    for piece, width in zip(pieces, widths, strict=True):
        yield piece.changed(run_on_prompt=width == max(widths), run_on_token_gen=width == 1)


def _adapter_stage(adapter: adapters.Adapter) -> StageModel:
    graph = adapter.model.graph
    stage = Stage(
        filename=f"{graph.name}.onnx",
        inputs=[each.name for each in graph.input],
        outputs=[each.name for each in graph.output],
        output_names_forwarder=adapter.forwarded,
        session_options={"provider_options": [], "intra_op_num_threads": 1},
    )
    return StageModel(stage, adapter.model)


def genai_config(
    plan: Plan,
    decoder: Decoder,
    growing: GrowingCache | None,
    settings: Settings,
    sizes: Sizes,
    stages: list[StageModel],
) -> GenaiConfig:
    inputs, outputs = _managed_names(decoder, growing) if growing else (adapters.INPUTS, adapters.OUTPUTS)
    window = plan.cache and SlidingWindow(
        window_size=prompt_chunk(plan, plan.cache), slide_inputs=False, slide_key_value_cache=False
    )
    model = ModelConfig(
        vocab_size=settings.vocab_size,
        context_length=sizes.context_length,
        bos_token_id=settings.bos_token_id,
        eos_token_id=settings.eos_tokens,
        pad_token_id=settings.pad_token,
        decoder=DecoderConfig(
            num_hidden_layers=len(decoder.cache) // 2,
            num_key_value_heads=sizes.heads,
            head_size=sizes.head_size,
            inputs=inputs,
            outputs=outputs,
            sliding_window=window,
            pipeline=[{PurePath(each.stage.filename).stem: each.stage for each in stages}],
        ),
    )
    search = {**settings.search, "max_length": sizes.context_length, "past_present_share_buffer": False}
    return GenaiConfig(model=model, search=search)


def _managed_names(decoder: Decoder, growing: GrowingCache) -> tuple[dict[str, str], dict[str, str]]:
    fed = {"input_ids": decoder.tokens, "attention_mask": decoder.mask, "position_ids": decoder.positions}
    inputs = {key: tensor.name for key, tensor in fed.items() if tensor}
    inputs |= dict(zip(("past_key_names", "past_value_names"), growing.inputs, strict=True))
    outputs = dict(zip(("present_key_names", "present_value_names"), growing.outputs, strict=True))
    return inputs, {"logits": decoder.logits.name, **outputs}
