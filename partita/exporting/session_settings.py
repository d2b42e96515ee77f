"""Derives one session's settings from those of the plan's instances."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnx import ModelProto

from partita.execution.run_settings import instance_named
from partita.exporting.annotations import (
    ANNOTATION_RULES,
    BASIC_OPTIMIZERS,
    annotate,
    annotation_rules,
    merging_optimizers,
    takes_only_contexts,
)
from partita.exporting.joiner import JoinedModel
from partita.exporting.providers import session_provider
from partita.exporting.session_file import OptimizationLevel, SessionFile, SessionModel, SessionState
from partita.exporting.versions import least_version
from partita.modelgraph.onnx_model.faulty_optimizers import faulty_optimizers
from partita.modelgraph.onnx_model.protos import all_nodes
from partita.planning.plan import Plan
from partita.runtime.runtime_settings import Fuser, Runtime
from partita.runtime.session_config import session_config
from partita.runtime.sessions import ort, safer_optimizations

_LEVELS: dict[Fuser, OptimizationLevel] = {"none": "disabled", "basic": "basic", "extended": "extended"}
_SAFEST_FIRST: list[Fuser] = ["none", "basic", "extended", "default", "all"]
_BUILT_IN_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview.training", "com.microsoft")


@dataclass(frozen=True)
class SessionSettings:
    """A session file whose optimizers are still being chosen."""

    base: SessionFile
    fuser: Fuser
    disabled_optimizers: tuple[str, ...]
    is_annotated: bool

    @classmethod
    def for_models(cls, plan: Plan, runtimes: Mapping[str, Runtime], joined: Sequence[JoinedModel]) -> Self:
        """The settings for each variant's model. It annotates their nodes, if any provider needs that."""
        compiled = {name: instance_named(plan, name).compiled for name in runtimes}
        providers = [session_provider(each, compiled[name]) for name, each in runtimes.items() if not each.is_cpu]
        providers.sort(key=takes_only_contexts)
        is_annotated = not all(map(takes_only_contexts, providers))
        for each in joined if is_annotated else ():
            annotate(each.model, each.providers)
        models = [each.model for each in joined]
        version = max(least_version(model, bool(providers), ort.__version__) for model in models)
        threads = [runtime.threads or 0 for runtime in runtimes.values() if runtime.is_cpu]
        base = SessionFile(
            providers=providers,
            # Several instances' threads are shares of a machine, which one session has to itself.
            intra_op_num_threads=threads[0] if len(threads) == 1 else 0,
            min_onnxruntime=".".join(map(str, version)),
            models=[],
            state=[SessionState(input=s.input, output=s.output, growing_axes=s.growing_axes) for s in plan.state],
            cache=plan.cache,
            fixed_values=plan.fixed_values,
            custom_op_domains=sorted({domain for model in models for domain in _custom_domains(model)}),
        )
        fusers = {runtime.fuser for name, runtime in runtimes.items() if not compiled[name]}
        fuser: Fuser = next((each for each in _SAFEST_FIRST if each in fusers), "default")
        starts_empty = [each.input for each in plan.state if each.growing_axes]
        faulty = [name for model in models for name in faulty_optimizers(model, starts_empty)]
        merging = [name for each in joined if is_annotated for name in merging_optimizers(each.model, each.providers)]
        # An app that leaves the level at its default must keep the placement too.
        crossing = BASIC_OPTIMIZERS if is_annotated and fuser == "none" else ()
        return cls(base, fuser, (*faulty, *merging, *crossing), is_annotated)

    def with_files(self, models: list[SessionModel], sha256: dict[str, str]) -> Self:
        return replace(self, base=self.base.model_copy(update={"models": models, "sha256": sha256}))

    def without(self, optimizers: Sequence[str]) -> Self:
        return replace(self, disabled_optimizers=(*self.disabled_optimizers, *optimizers))

    def safer_in_turn(self) -> Iterator[Self]:
        """These settings, and then those that the executor tries if a piece fails to load on the CPU."""
        yield self
        for runtime, disabled in safer_optimizations(Runtime(fuser=self.fuser), self.disabled_optimizers):
            yield replace(self, fuser=runtime.fuser, disabled_optimizers=tuple(disabled))

    def session_file(self) -> SessionFile:
        # The default's entries change nothing at these levels, and protect an app that doesn't set the level.
        fuser: Fuser = "default" if self.fuser in ("none", "basic") else self.fuser
        config = session_config(Runtime(fuser=fuser), sorted(set(self.disabled_optimizers)))
        if self.is_annotated:
            config[ANNOTATION_RULES] = annotation_rules(self.base.providers)
        changes = {"session_config": config, "graph_optimization_level": _LEVELS.get(self.fuser, "all")}
        return self.base.model_copy(update=changes)


def _custom_domains(model: ModelProto) -> set[str]:
    nodes = all_nodes(model)
    functions = {(function.domain, function.name) for function in model.functions}
    return {node.domain for node in nodes if (node.domain, node.op_type) not in functions} - {*_BUILT_IN_DOMAINS}
