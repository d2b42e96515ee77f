"""The feeds on which each variant's accuracy is measured: the samples that fit it, or made-up ones."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from onnx import TensorProto, TypeProto

from partita.accuracy.emulation.emulator import Emulator
from partita.basics.errors import InputError, listed
from partita.basics.options.declaration import default_options
from partita.devices.cost_tables import CostLayers
from partita.devices.devices_file import devices_from
from partita.devices.node_prices import price_graph
from partita.feeds.given_samples import GivenFeed, checked_samples
from partita.feeds.part_feeds import computed_inputs, plan_before, resizing_notes
from partita.feeds.reference import Reference, Sample
from partita.feeds.steps import steps_of_model
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.dependencies import table_rows
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.shapes.tensor_info import to_type
from partita.partitioners.greedy import GreedyFirstSupport
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.plan import Plan
from partita.planning.problem import Problem
from partita.planning.variants.joint_problem import plan_variants
from partita.planning.variants.variant import Variant
from partita.runtime.made_up_inputs import DeclaredInput, TriedFeed
from partita.runtime.sample_files import SampleFile

WITHOUT_ACCURACY = "plan without regard to accuracy with --min-sqnr-db none"


class Feeds:
    """Making one checks the samples, and runs nothing."""

    def __init__(self, variants: Sequence[Variant[OnnxModel]], options: Mapping[str, Any]) -> None:
        """Of a request's `options`, it reads `samples` and `state`."""
        self._variants = variants
        plan = _plan_on_one_device(variants, options)
        self._plans = list(plan.by_variant().values())
        self._given = checked_samples(plan, cast(Sequence[SampleFile], options["samples"]))
        self._resized: dict[str, None] = {}

    @property
    def count(self) -> int:
        """How many samples the user gave."""
        return len(self._given)

    @property
    def warnings(self) -> list[str]:
        fitted = {index for each in self._given for index in each.variants}
        others = [variant.name for index, variant in enumerate(self._variants) if index not in fitted]
        note = f"No sample has the sizes of the variant {listed(others)}, so its accuracy is that on made-up inputs."
        return [*[note] * bool(fitted and others), *resizing_notes(self._resized)]

    def of_variant(self, index: int, run: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Sample]:
        """The variant's feeds with their outputs from `run`, which raises `SessionError` if the model fails.

        With state, a sequence's steps come last. They go on from the first sample, if that allows enough of them.
        """
        model, plan = self._variants[index].model, self._plans[index]
        integers = [name for name in plan.inputs if "int" in (model.graph.tensors[name].dtype or "")]
        declared = [DeclaredInput(name, _type_name(model.type_of(name))) for name in plan.inputs]
        reference = Reference(plan, run, declared, table_rows(model.ir.graph, integers), _before(model, plan))
        given = [_sample_of(each, reference) for each in self._given if index in each.variants]
        self._resized |= reference.resized
        first, *others = given or [Sample(each.feed, each.outputs) for each in _made_up(reference, plan)]
        if not plan.state:
            return [first, *others]
        steps = steps_of_model(reference, plan, first)
        is_left_out = first.is_given and steps[0].feed is not first.feed
        return [*[first] * is_left_out, *others, *steps]

    def with_own_state(self, index: int, sample: Sample, last_outputs: Mapping[str, Any]) -> dict[str, Any]:
        """The sample's feed. In a later step, the state is that of `last_outputs`, so that errors add up."""
        if sample.step <= 1:
            return sample.feed
        return sample.feed | {each.input: last_outputs[each.output] for each in self._plans[index].state if each.output}


def _plan_on_one_device(variants: Sequence[Variant[OnnxModel]], options: Mapping[str, Any]) -> Plan:
    """A plan says which feeds a bundle takes, whatever its placement. This one is quick, and no device can fail it."""
    devices = devices_from([{"name": "cpu", "ops": "*"}])
    only_state = default_options(PlanOptions) | {"state": options["state"]}

    def problem_of(graph: Graph) -> Problem:
        return Problem(graph, devices, price_graph(graph, devices, CostLayers()), only_state)

    return plan_variants(variants, devices, problem_of, GreedyFirstSupport()).plan


def _before(model: OnnxModel, plan: Plan) -> Reference | None:
    """What computes the start tensors of a part."""
    if not (model.ir.surroundings and computed_inputs(plan)):
        return None
    around, own = model.ir.surroundings, plan_before(plan)
    before = model.after(around.before)
    declared = [DeclaredInput(name, _type_name(to_type(around.model_inputs[name]))) for name in own.inputs]
    integers = [each.name for each in declared if "int" in each.type]
    tables = table_rows(model.ir.graph, integers) | table_rows(before.ir.graph, integers)
    # It runs once for each feed, so it keeps nothing, and leaves the memory to the part.
    return Reference(own, Emulator(before, max_bytes=0).run, declared, tables)


def _sample_of(given: GivenFeed, reference: Reference) -> Sample:
    with given.file.named_in_errors():
        feed = reference.feed(given.feed)
        return Sample(feed, reference.run(feed), is_given=True)


def _made_up(reference: Reference, plan: Plan) -> list[TriedFeed]:
    if plan.assumptions.stated:
        with suppress(InputError):
            return reference.feed_maker(reference.assumed_shapes()).typical()
    try:
        return reference.feed_maker().typical()
    except InputError as error:
        cause = error.message.rpartition("\n")[0]
        fix = f"Give real ones with --samples, or {WITHOUT_ACCURACY}."
        raise InputError("accuracy-unknown", f"Accuracy can't be measured. {cause}\n{fix}", "samples") from None


def _type_name(declared: TypeProto) -> str:
    """onnxruntime's name for a type, such as `seq(tensor(float))`."""

    def element(number: int) -> str:
        return str(TensorProto.DataType.Name(number)).lower()

    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(declared.map_type.key_type)},{_type_name(declared.map_type.value_type)})"
    return f"tensor({element(declared.tensor_type.elem_type or TensorProto.FLOAT)})"
