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
    """Plans a model on what its devices' providers take. It keeps the providers loaded for any number of plans."""

    def __init__(self, probes: dict[str, ProviderProbe], by_signature: bool) -> None:
        self.probes, self._by_signature = probes, by_signature
        self._caches: dict[str, SupportCache] = {}

    def plan_with_answers(
        self,
        variants: Variants,
        plan: _Planner,
        devices: DeviceList,
        tables: CostLayers,
        options: PlanOptions,
        progress: Progress,
    ) -> Planned:
        """Calls `plan` with devices that hold their providers' answers, and adds the warnings about those answers.

        `variants`, `tables` and `options` must be the ones that `plan` uses.
        """
        planned = (
            self._plan_until_pieces_load(variants, plan, devices, tables, options, progress)
            if self.probes
            else plan(devices)
        )
        return planned.map(lambda each: each.with_warnings(answer_warnings(each)))

    def _plan_until_pieces_load(
        self,
        variants: Variants,
        plan: _Planner,
        listed: DeviceList,
        tables: CostLayers,
        options: PlanOptions,
        progress: Progress,
    ) -> Planned:
        """Plans again and again, until every piece loads on its provider.

        A provider's answer about a node can depend on the nodes around it and on the optimizations, so one question
        about the whole model gives only a first guess. Each round plans on the answers so far, and loads each piece as
        it will be run. The nodes that are declined there count as unsupported in the next round.

        The loop ends, since every round but the last refuses another node or asks about a new signature. Pieces that
        are the same as in an earlier round are not loaded again.
        """
        digest = variants[0].model.digest
        # Answers that will be saved must cover each form of the model that planning tries, and so they add up.
        if not (self._by_signature and self._caches):
            self._caches = {name: SupportCache(probe, self._by_signature) for name, probe in self.probes.items()}
        caches = self._caches

        def answered_devices(pieces: dict[str, list[str]]) -> DeviceList:
            filled = {name: cache.answers(digest, pieces.get(name, ())) for name, cache in caches.items()}
            return DeviceList(
                devices=[
                    each.model_copy(update={"answers": filled[each.name]}) if each.name in filled else each
                    for each in listed.devices
                ]
            )

        def ask_about_new_nodes_in(models: Iterable[OnnxModel]) -> bool:
            progress("asking the provider", None)
            return sum(cache.ask_about_new_nodes(each) for each in models for cache in caches.values()) > 0

        def rewritten_models() -> Iterator[OnnxModel]:
            return RewriteChooser(variants, answered_devices({}), tables, options, progress).models_to_ask_about()

        ask_about_new_nodes_in(each.model for each in variants)
        while True:
            # A rule's new nodes may be declined in turn, and then another rule gets its chance.
            while options["rewrite"] and ask_about_new_nodes_in(rewritten_models()):
                pass
            planned = plan(answered_devices({}))
            pieces: dict[str, list[str]] = {}
            # A rewrite may have brought in nodes that the providers have not been asked about.
            is_known = not ask_about_new_nodes_in(map(_model_of, planned.variants))
            if is_known and all(_check_pieces(each, caches, pieces, progress) for each in planned.variants):
                break
        devices = answered_devices(pieces)
        return planned.map(lambda each: replace(each, problem=each.problem.with_devices(devices)))


@contextmanager
def open_support_query(
    devices: DeviceList, trusted: TrustedOptions, scratch: Path | None, by_signature: bool
) -> Iterator[SupportQuery]:
    """Starts a process for each device that has `ask_provider`. Their files go into a temporary folder in `scratch`."""
    with ExitStack() as stack:
        made = tempfile.TemporaryDirectory(prefix="partita-", dir=scratch, ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(made)).absolute()
        probes = {}
        for index, device in enumerate(devices.devices):
            if device.ask_provider:
                log = folder / f"{index}.log"
                process = ProviderProcess(device.name, device.runtime.provider, device.ask_timeout_s, log)
                probes[device.name] = ProviderProbe(device, trusted, stack.enter_context(closing(process)), folder)
        yield SupportQuery(probes, by_signature)


def _model_of(planned: PlannedModel) -> OnnxModel:
    assert isinstance(planned.model, OnnxModel)
    return planned.model


def _check_pieces(
    planned: PlannedModel, caches: dict[str, SupportCache], fingerprints: dict[str, list[str]], progress: Progress
) -> bool:
    """Loads the pieces of the devices that are asked, and returns whether all of them load.

    It records the declined nodes in `caches`, and adds the pieces' fingerprints to `fingerprints`, by device.
    """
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
