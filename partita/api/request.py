"""A partition request, and the way from it to a bundle: read, plan, write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from partita.api.function_calls import InliningPolicy, has_answered_calls
from partita.api.options import Options, check_cache_options, check_variants_fit_dims
from partita.api.plan_id import measured_id, request_id, result_id
from partita.basics.errors import InputError, listed, quoted
from partita.basics.options.declaration import default_options
from partita.basics.progress import Progress, no_progress
from partita.bundles.bundle_files import write_files
from partita.bundles.plan_file import PLAN_FILE
from partita.devices.cost_tables import CostLayers
from partita.devices.node_prices import price_graph
from partita.devices.operator_names import check_operators, with_files_checked
from partita.devices.spec import DeviceList
from partita.modelgraph.graph import Graph
from partita.modelgraph.model import MAX_NODES, Model, ReadOptions
from partita.modelgraph.model_reader import read_model
from partita.partitioners.registry import Strategy, find_strategy
from partita.planning.contract import ModelPartitioner
from partita.planning.inputs.state_pairs import state_pairs
from partita.planning.plan import Plan
from partita.planning.problem import Problem
from partita.planning.variants.joint_problem import plan_variants
from partita.planning.variants.variant import Planned, Variant
from partita.planning.variants.variant_checks import check_distinct, check_fixed_state
from partita.runtime.provider_options import TrustedOptions

if TYPE_CHECKING:
    from partita.asking.support_query import SupportQuery
    from partita.modelgraph.onnx_model.loaded_model import OnnxModel


@dataclass(frozen=True)
class PartitionRequest:
    model: Path | dict[str, Any]
    devices: DeviceList
    options: Options = field(default_factory=lambda: default_options(Options))
    trusted: bool = False
    """False on a server. Where it is true, links are followed and a partitioner may be a file."""
    max_nodes: int = MAX_NODES
    memory_bytes: int | None = None
    """The memory that the process may use, which a server limits."""
    own_strategy: Strategy | None = None
    """A caller's class or instance, in place of the one that the options name."""
    provider_options: TrustedOptions = field(default_factory=TrustedOptions)

    @cached_property
    def strategy(self) -> Strategy:
        return self.own_strategy or find_strategy(self.options["partitioner"], self.trusted)

    @property
    def costs(self) -> CostLayers:
        return cost_layers(self.options)

    def read(self, progress: Progress = no_progress) -> Model:
        progress("reading", None)
        model = read_model(self.model, self._read_options(), progress)
        inlined = {name for name, why in model.graph.removed_nodes.items() if why == "inlined"}
        if inlined and any(device.answers for device in self.devices.devices):
            whole = read_model(self.model, replace(self._read_options(), should_inline=None), progress)
            model = whole if has_answered_calls(whole.graph, inlined, self.devices) else model
        if (known := model.known_operators()) is not None:
            check_operators(self.devices, known)
        return model

    def problem(self, graph: Graph, progress: Progress = no_progress) -> Problem:
        return Problem(graph, self.devices, price_graph(graph, self.devices, self.costs), self.options, progress)

    def partitioner(self) -> ModelPartitioner:
        return self.strategy.create(self.options["partitioner_option"])

    def _read_options(self) -> ReadOptions:
        devices = self.devices.devices
        return ReadOptions(
            inputs=self.options,
            targets=tuple(dict.fromkeys(device.target for device in devices if device.opset or device.max_ir_version)),
            max_nodes=self.max_nodes,
            follow_links=self.trusted,
            with_signatures=any(device.is_answered for device in devices),
            should_inline=InliningPolicy(self.devices, self.options, self.costs),
        )


def cost_layers(options: Options) -> CostLayers:
    return CostLayers(options["preferred_costs"], tuple(options["costs"]), options["fallback_costs"])


Planner: TypeAlias = Callable[[PartitionRequest, ModelPartitioner, Progress], Planned]
_Variants: TypeAlias = Sequence[Variant[Model]]


def partition_into(request: PartitionRequest, folder: Path | None, progress: Progress = no_progress) -> Plan:
    """Fill the empty `folder` with the request's bundle. Without one, only plan."""
    partitioner = request.partitioner()
    model = request.read(progress)
    with planner_for(request, model, progress, folder) as plan_with:
        planned = plan_with(request, partitioner, progress)
    if model.graph.runnable:
        # Imported here, since a JSON graph is planned without onnx.
        from partita.api.kernel_warnings import with_kernel_warnings

        planned = planned.map(with_kernel_warnings)
    plan = write_files(planned, folder, progress) if folder else planned.plan
    identity = request_id(model.digest, planned.devices, request.options, request.strategy)
    if request.options["deadline_s"] or request.own_strategy:
        identity = result_id(identity, plan)
    elif plan.accuracy:
        identity = measured_id(identity, plan)
    plan = plan.model_copy(update={"id": identity})
    if folder:
        (folder / PLAN_FILE).write_bytes(plan.to_json())
    return plan


@contextmanager
def planner_for(
    request: PartitionRequest, model: Model, progress: Progress, scratch: Path | None = None, by_signature: bool = False
) -> Iterator[Planner]:
    """A function that plans the model for this request, or for others that differ in nothing that a provider sees."""
    if request.options["approximate"] and not request.options["rewrite"]:
        raise InputError("bad-option", "--approximate only widens --rewrite. Add that, or remove it.", "approximate")
    variants = variants_of(model, request, progress)
    is_wanted = request.options["min_sqnr_db"] is not None
    if is_wanted and request.options["samples"] and model.graph.runnable:
        # Imported here, since a JSON graph is planned without onnx.
        from partita.accuracy.feeds import feeds_for

        # Samples that don't fit are refused before any planning, and also where nothing would run them.
        feeds_for(_as_onnx(variants), request.options)
    with _support_query(request, model, progress, scratch, by_signature) as query:

        def plan(
            each: PartitionRequest,
            partitioner: ModelPartitioner,
            progress: Progress,
            own: _Variants,
            devices: DeviceList,
        ) -> Planned:
            def plan_on(answered: DeviceList) -> Planned:
                return _planned(own, replace(each, devices=answered), partitioner, progress)

            if query is None:
                return plan_on(devices)
            return query.plan_with_answers(_as_onnx(own), plan_on, devices, each.costs, each.options, progress)

        if not (is_wanted and model.graph.runnable and any(device.narrows for device in request.devices.devices)):
            yield lambda each, partitioner, progress: _unmeasured(
                plan(each, partitioner, progress, variants, each.devices.without_findings()), each.options
            )
        else:
            # Imported here, since a JSON graph is planned without onnx.
            from partita.accuracy.accurate_planner import AccuratePlanner

            probes = query.probes if query else {}
            accurate = AccuratePlanner(_as_onnx(variants), request.options, probes, request.memory_bytes, progress)
            yield lambda each, partitioner, progress: accurate.planned(
                partial(plan, each, partitioner, progress), each.devices, progress
            )


def _support_query(
    request: PartitionRequest, model: Model, progress: Progress, scratch: Path | None, by_signature: bool
) -> "AbstractContextManager[SupportQuery | None]":
    """What the providers say, where any device's support is a provider's answer."""
    if not (answered := [device.name for device in request.devices.devices if device.is_answered]):
        return nullcontext()
    if not model.graph.runnable:
        message = f"A provider answers only for ONNX models. For a JSON graph, list the ops of {listed(answered)}."
        raise InputError("not-runnable", message, "model")
    # Imported here, since a JSON graph is planned without onnx.
    from partita.asking.support_query import open_support_query

    if any(device.ask_provider for device in request.devices.devices):
        progress("asking the provider", None)
    return open_support_query(request.devices, request.provider_options, scratch, by_signature)


def _unmeasured(planned: Planned, options: Options) -> Planned:
    """The plan with a warning, where the user may think that its accuracy was measured."""
    if options["min_sqnr_db"] is None:
        warnings = ["--samples did nothing, since --min-sqnr-db is none."] * bool(options["samples"])
    elif narrowing := sorted(planned.narrowing_devices):
        warnings = [
            f"A JSON graph can't be run, so its accuracy in the narrower types of {listed(narrowing)} is unknown. "
            "Plan the ONNX model to have it measured, or give --min-sqnr-db none."
        ]
    else:
        unused = "--samples did nothing, since no node is on a device that narrows numbers. Its computes_in says so."
        warnings = [unused] * bool(options["samples"])
    return planned.map(lambda each: each.with_warnings(warnings)) if warnings else planned


def variants_of(model: Model, request: PartitionRequest, progress: Progress) -> _Variants:
    """The variants that `variant` or `cache` asks for, or else the model alone."""
    options = request.options
    check_cache_options(options)
    if length := options["cache"]:
        if not model.graph.runnable:
            raise InputError("not-runnable", "--cache needs an ONNX model. For a JSON graph, use --state.", "cache")
        # Imported here, since a JSON graph is planned without onnx.
        from partita.api.cache_variants import cache_variants

        return cache_variants(
            cast("OnnxModel", model), length, options["prompt_chunk"], request.devices, request.memory_bytes, progress
        )
    if not options["variant"]:
        return [Variant(model)]
    check_variants_fit_dims(options)
    variants = []
    for name, dims in options["variant"].items():
        try:
            variants.append(Variant(model.with_dims(dims), name, dims))
        except InputError as error:
            raise InputError(error.code, f"Variant {quoted(name)}: {error.message}", "variant") from None
    graphs = {each.name: each.model.graph for each in variants}
    check_distinct(graphs)
    check_fixed_state(graphs, state_pairs(model.graph, options["state"]))
    return variants


def _planned(
    variants: _Variants, request: PartitionRequest, partitioner: ModelPartitioner, progress: Progress
) -> Planned:
    if any(device.ops_from_file for device in request.devices.devices):
        request = replace(request, devices=with_files_checked(request.devices, variants[0].model.known_operators()))
    options = request.options
    if options["rewrite"] and variants[0].model.graph.runnable:
        # Imported here, since a JSON graph is planned without onnx.
        from partita.rewrites.choice.chooser import RewriteChooser

        chooser = RewriteChooser(_as_onnx(variants), request.devices, request.costs, options, progress)
        return chooser.planned(partitioner)
    progress("planning", None)
    planned = plan_variants(variants, request.devices, lambda graph: request.problem(graph, progress), partitioner)
    if options["rewrite"]:
        warning = "--rewrite did nothing: the nodes of a JSON graph are never rewritten."
        return planned.map(lambda each: each.with_warnings([warning]))
    return planned


def _as_onnx(variants: _Variants) -> "Sequence[Variant[OnnxModel]]":
    """For variants whose graphs are runnable, as only those of an ONNX model are."""
    return cast("Sequence[Variant[OnnxModel]]", variants)
