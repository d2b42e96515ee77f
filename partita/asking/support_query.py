"""The loop around planning: ask, plan, load each piece, and plan again without what was declined."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from partita.asking.fingerprints import fingerprint
from partita.asking.provider_probe import ProviderProbe
from partita.asking.saved_answers import answer_warnings
from partita.asking.support_cache import SupportCache
from partita.basics.progress import Progress
from partita.devices.cost_tables import CostLayers
from partita.devices.spec import DeviceList
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.ports import pieces_of
from partita.planning.variants.variant import Planned, PlannedModel
from partita.rewrites.choice.candidates import Variants
from partita.rewrites.choice.chooser import RewriteChooser
from partita.runtime.provider_options import TrustedOptions
from partita.runtime.provider_process import ProviderProcess

_Planner: TypeAlias = Callable[[DeviceList], Planned]


class SupportQuery:
    """The providers of the devices that have `ask_provider`, held for any number of plans of one model."""

    def __init__(self, variants: Variants, probes: dict[str, ProviderProbe], by_signature: bool) -> None:
        self._variants, self._probes, self._by_signature = variants, probes, by_signature

    def planned(
        self, plan: _Planner, devices: DeviceList, tables: CostLayers, options: PlanOptions, progress: Progress
    ) -> Planned:
        """The plan's devices hold the answers. `tables` and `options` are those that `plan` uses."""
        planned = self._repaired(plan, devices, tables, options, progress) if self._probes else plan(devices)
        return planned.map(lambda each: each.with_warnings(answer_warnings(each)))

    def _repaired(
        self, plan: _Planner, listed: DeviceList, tables: CostLayers, options: PlanOptions, progress: Progress
    ) -> Planned:
        """A plan whose pieces all load. It ends, since each round learns of a new kind of node or refuses one more."""
        digest = self._variants[0].model.digest
        caches = {name: SupportCache(probe, self._by_signature) for name, probe in self._probes.items()}

        def answered(pieces: dict[str, list[str]]) -> DeviceList:
            filled = {name: cache.answers(digest, pieces.get(name, ())) for name, cache in caches.items()}
            return DeviceList(
                devices=[
                    each.model_copy(update={"answers": filled[each.name]}) if each.name in filled else each
                    for each in listed.devices
                ]
            )

        def learned(models: Iterable[OnnxModel]) -> bool:
            progress("asking the provider", None)
            return sum(cache.ask_about_new_nodes(each) for each in models for cache in caches.values()) > 0

        def rewritten() -> Iterator[OnnxModel]:
            return RewriteChooser(self._variants, answered({}), tables, options, progress).models_to_ask_about()

        learned(each.model for each in self._variants)
        while True:
            # A rule's new nodes may be declined in turn, and then another rule gets its chance.
            while options["rewrite"] and learned(rewritten()):
                pass
            planned = plan(answered({}))
            pieces: dict[str, list[str]] = {}
            is_known = not learned(map(_model_of, planned.variants))
            if is_known and all(_loads(each, caches, pieces, progress) for each in planned.variants):
                break
        devices = answered(pieces)
        return planned.map(lambda each: replace(each, problem=each.problem.with_devices(devices)))


@contextmanager
def open_support_query(
    variants: Variants, devices: DeviceList, trusted: TrustedOptions, scratch: Path | None, by_signature: bool
) -> Iterator[SupportQuery]:
    """Starts a process for each device to ask. Their files go into a temporary folder, in `scratch` if given."""
    with ExitStack() as stack:
        made = tempfile.TemporaryDirectory(prefix="partita-", dir=scratch, ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(made)).absolute()
        probes = {}
        for index, device in enumerate(devices.devices):
            if device.ask_provider:
                log = folder / f"{index}.log"
                process = ProviderProcess(device.name, device.runtime.provider, device.ask_timeout_s, log)
                probes[device.name] = ProviderProbe(device, trusted, stack.enter_context(closing(process)), folder)
        yield SupportQuery(variants, probes, by_signature)


def _model_of(planned: PlannedModel) -> OnnxModel:
    assert isinstance(planned.model, OnnxModel)
    return planned.model


def _loads(
    planned: PlannedModel, caches: dict[str, SupportCache], fingerprints: dict[str, list[str]], progress: Progress
) -> bool:
    """Adds the fingerprints of each device's pieces. If one doesn't load, its device's cache has the refusals."""
    model, problem, layout = _model_of(planned), planned.problem, planned.solution.layout
    all_load = True
    for position, (piece, (index, members)) in enumerate(
        zip(pieces_of(problem, layout, planned.plan), layout, strict=True)
    ):
        instance = problem.instances[index]
        if cache := caches.get(instance.device.name):
            progress("loading the pieces", position / len(layout))
            nodes = [problem.nodes[node] for node in members]
            declined = cache.probe.check_piece(model, nodes, piece, instance.device.instance_names.index(instance.name))
            cache.record([node for node in nodes if node.name in declined], declined)
            all_load &= not declined
            fingerprints.setdefault(instance.device.name, []).append(fingerprint(piece, nodes))
    return all_load
