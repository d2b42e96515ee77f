"""The loop around planning: ask, plan, load each piece, and plan again without what was declined."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from partita.planning.planner import Planned
from partita.planning.ports import pieces_of
from partita.rewrites.choice.chooser import models_to_ask_about
from partita.runtime.provider_options import TrustedOptions
from partita.runtime.provider_process import ProviderProcess

_Planner: TypeAlias = Callable[[DeviceList], Planned]


class SupportQuery:
    """The providers of the devices that have `ask_provider`, held for any number of plans of one model."""

    def __init__(self, models: Sequence[OnnxModel], probes: dict[str, ProviderProbe], by_signature: bool) -> None:
        """`models` are the model's variants, or itself."""
        self._models, self._probes, self._by_signature = models, probes, by_signature

    def planned(
        self, plan: _Planner, devices: DeviceList, tables: CostLayers, options: PlanOptions, progress: Progress
    ) -> Planned:
        """The plan's devices hold the answers. `tables` and `options` are those that `plan` uses."""
        planned = self._repaired(plan, devices, tables, options, progress) if self._probes else plan(devices)
        warnings = [
            *planned.plan.warnings,
            *dict.fromkeys(warning for part in planned.parts for warning in answer_warnings(part)),
        ]
        return replace(planned, plan=planned.plan.model_copy(update={"warnings": warnings}))

    def _repaired(
        self, plan: _Planner, listed: DeviceList, tables: CostLayers, options: PlanOptions, progress: Progress
    ) -> Planned:
        """A plan whose pieces all load. It ends, since each round learns of a new kind of node or refuses one more."""
        model = self._models[0]
        caches = {name: SupportCache(probe, self._by_signature) for name, probe in self._probes.items()}

        def answered(pieces: dict[str, list[str]]) -> DeviceList:
            filled = {name: cache.answers(model.digest, pieces.get(name, ())) for name, cache in caches.items()}
            return DeviceList(
                devices=[
                    each.model_copy(update={"answers": filled[each.name]}) if each.name in filled else each
                    for each in listed.devices
                ]
            )

        def learned(models: Iterable[OnnxModel]) -> bool:
            progress("asking the provider", None)
            return sum(cache.ask_about_new_nodes(each) for each in models for cache in caches.values()) > 0

        learned(self._models)
        while True:
            # A rule's new nodes may be declined in turn, and then another rule gets its chance.
            while options["rewrite"] and learned(models_to_ask_about(model, answered({}), tables, options, progress)):
                pass
            planned = plan(answered({}))
            assert isinstance(planned.model, OnnxModel)
            pieces: dict[str, list[str]] = {}
            if not learned([planned.model]) and all(_loads(part, caches, pieces, progress) for part in planned.parts):
                devices = answered(pieces)
                variants = tuple(replace(each, problem=each.problem.with_devices(devices)) for each in planned.variants)
                return replace(planned, problem=planned.problem.with_devices(devices), variants=variants)


@contextmanager
def open_support_query(
    models: Sequence[OnnxModel], devices: DeviceList, trusted: TrustedOptions, scratch: Path | None, by_signature: bool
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
        yield SupportQuery(models, probes, by_signature)


def _loads(
    planned: Planned, caches: dict[str, SupportCache], fingerprints: dict[str, list[str]], progress: Progress
) -> bool:
    """Adds the fingerprints of each device's pieces. If one doesn't load, its sheet has the refusals."""
    model, problem, layout = planned.model, planned.problem, planned.solution.layout
    assert isinstance(model, OnnxModel)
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
