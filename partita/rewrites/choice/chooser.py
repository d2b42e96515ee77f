"""Planning with rewrites. The plan without them always competes, so the result is never worse."""

from collections.abc import Iterator, Sequence

from partita.basics.errors import InputError, NoPlanError, listed, printable
from partita.basics.progress import Progress
from partita.basics.quantities import counted
from partita.devices.cost_tables import CostLayers
from partita.devices.node_prices import price_graph
from partita.devices.spec import Device, DeviceList
from partita.devices.support import Support
from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.partitioners.greedy import GreedyFirstSupport
from partita.planning.clock import Clock
from partita.planning.contract import ModelPartitioner
from partita.planning.inputs.instances import instances_of
from partita.planning.inputs.plan_options import PlanOptions
from partita.planning.plan import Plan, Rewrite, SkippedRewrite
from partita.planning.planner import Planned, plan_of
from partita.planning.problem import Problem
from partita.rewrites.choice.offers import Offer, Offers
from partita.rewrites.choice.screen import Screen
from partita.rewrites.choice.trials import Choice, Trial, Trials, compatible, score_of
from partita.rewrites.choice.user_constraints import UserConstraints
from partita.rewrites.expansion import sharing_weights
from partita.rewrites.requantizer import ESTIMATED


def plan_with_rewrites(
    model: OnnxModel,
    devices: DeviceList,
    tables: CostLayers,
    options: PlanOptions,
    partitioner: ModelPartitioner,
    progress: Progress,
) -> Planned:
    def problem_of(graph: Graph, chosen: PlanOptions) -> Problem:
        return Problem(graph, devices, price_graph(graph, devices, tables), chosen, progress)

    costs = price_graph(model.graph, devices, tables)
    constraints = UserConstraints(model.graph, devices, instances_of(devices, costs, options), options)
    found = Offers(model, devices, constraints, options["approximate"], progress)
    reasons = dict(found.reasons)
    trials = Trials(model, found.all, constraints, problem_of)
    offers, rewritten = _holding_in_place(devices.devices, model, found.all, reasons)
    progress("planning", None)
    screening = Screen(trials, offers, options["effort"], progress)
    best = _best(trials, offers, rewritten, partitioner, screening, Clock(options["deadline_s"]))
    if best is None:
        raise _no_plan(trials.failure(compatible(offers), partitioner), reasons)
    for offer in reversed(offers):
        name = printable(devices.devices[offer.device].name)
        reasons |= {node.name: f"{name}: the plan would be no better" for node in offer.nodes}
    try:
        unrewritten = Problem(model.graph, devices, costs, options)
    except NoPlanError:
        # Only the rewrites make the model run at all.
        unrewritten = None
    plan = plan_of(best.problem, partitioner.name, best.solution, unrewritten)
    plan = _with_rewrites(plan, model.graph, best, reasons)
    if any(each.priced_by.keys() - {"roofline"} for each in costs) and (estimated := _estimated(best)):
        warning = (
            f"The cost tables lack the new nodes of {counted(len(estimated), 'rewrite')} ({listed(estimated)}), so an "
            "estimate was weighed against measured times, and the gain may not be real. Compare with partita bench."
        )
        plan = plan.model_copy(update={"warnings": [*plan.warnings, warning]})
    return Planned(best.model, best.problem, best.solution, plan)


def models_to_ask_about(
    model: OnnxModel, devices: DeviceList, tables: CostLayers, options: PlanOptions, progress: Progress
) -> Iterator[OnnxModel]:
    """Rewritten models that have, among them, the new nodes of every rewrite that `plan_with_rewrites` would weigh."""
    instances = instances_of(devices, price_graph(model.graph, devices, tables), options)
    constraints = UserConstraints(model.graph, devices, instances, options)
    offers = Offers(model, devices, constraints, options["approximate"], progress).all
    return (rewritten for _, rewritten in _batches(model, offers))


def _batches(model: OnnxModel, offers: Sequence[Offer]) -> Iterator[tuple[Choice, OnnxModel]]:
    """Each offer once, with others that go together, and the model that they make."""
    unseen = list(offers)
    while unseen:
        batch = compatible(unseen)
        replacements = list(sharing_weights(offer.replacement for offer in unseen if offer in batch))
        unseen = [offer for offer in unseen if offer not in batch]
        try:
            yield batch, model.replaced(replacements)
        except InputError as error:
            if error.code != "too-many-nodes":
                raise


def _holding_in_place(
    devices: Sequence[Device], model: OnnxModel, offers: Sequence[Offer], reasons: dict[str, str]
) -> tuple[list[Offer], OnnxModel | None]:
    """The offers that the device still accepts inside the whole model, and the model with all that go together."""
    supports = [Support(device) for device in devices]
    kept = list(offers)
    models: dict[Choice, OnnxModel] = {}
    for batch, rewritten in _batches(model, offers):
        models = models or {batch: rewritten}
        owners = {node.name: offer for offer in batch for node in offer.nodes}
        failures, faulty = rewritten.failures, set()
        for node in rewritten.graph.nodes:
            offer = next((owners[name] for name in node.origins if name in owners), None)
            refusal = offer and supports[offer.device].refusal(node)
            if offer and (why := refusal.message if refusal else failures.get(node.name)):
                faulty.add(offer)
                reason = f"{printable(devices[offer.device].name)}: it would need {printable(node.op)} ({why})"
                reasons |= {each.name: reason for each in offer.nodes}
        kept = [offer for offer in kept if offer not in faulty]
    return kept, models.get(compatible(kept))


def _best(
    trials: Trials,
    offers: list[Offer],
    rewritten: OnnxModel | None,
    partitioner: ModelPartitioner,
    screening: Screen,
    deadline: Clock,
) -> Trial | None:
    """At most four runs of the user's strategy, unless that is the fast one itself."""
    plain = trials.run(frozenset(), partitioner, deadline_s=deadline.share(4 if offers else 1))
    if not offers:
        return plain
    is_fast = partitioner.name == GreedyFirstSupport.name
    everything = compatible(offers)
    full = trials.run(everything, GreedyFirstSupport(), rewritten)
    size = len(full.problem.nodes) if full else sum(len(offer.expansion.nodes) for offer in offers)
    start = plain if is_fast else trials.run(frozenset(), GreedyFirstSupport())
    screened = screening.search(start, full, size, deadline.share(1 if is_fast else 4))
    if is_fast:
        return screened
    # A search uses rewrites that greedy can't, such as those that let a second device share the work.
    finalists: dict[Choice, OnnxModel | None] = (
        {screened.choice: screened.model} if screened and screened.choice else {}
    )
    finalists[everything] = full.model if full else rewritten
    best = plain
    for done, (choice, model) in enumerate(finalists.items()):
        trial = trials.run(choice, partitioner, model, deadline.share(len(finalists) - done + 1))
        best = trial if score_of(trial).beats(score_of(best)) else best
    if best and (idle := {offer for offer in best.choice if _is_idle(best, offer)}):
        leaner = plain if idle == best.choice else trials.run(best.choice - idle, partitioner, None, deadline.share(1))
        best = best if best.score.beats(score_of(leaner)) else leaner
    return best


def _is_idle(trial: Trial, offer: Offer) -> bool:
    """Whether none of its nodes went to the device that they were made for."""
    devices = {trial.problem.instances[instance].device_index for instance, _ in trial.places(offer)}
    return bool(devices) and offer.device not in devices and not offer.is_required


def _estimated(trial: Trial) -> list[str]:
    """The first node of each rewrite that has a new node which the roofline priced."""
    problem = trial.problem
    rooflines = price_graph(problem.graph, problem.devices, CostLayers())

    def is_estimated(instance: int, node: int) -> bool:
        device = problem.instances[instance].device_index
        return problem.costs[device].node_ms[node] == rooflines[device].node_ms[node]

    offers = [offer for offer in trial.choice if any(is_estimated(*place) for place in trial.places(offer))]
    return sorted(offer.nodes[0].name for offer in offers)


def _no_plan(error: NoPlanError | InputError, reasons: dict[str, str]) -> Exception:
    if not isinstance(error, NoPlanError) or error.node not in reasons:
        return error
    return NoPlanError(error.code, f"{error.message} It can't be rewritten for {reasons[error.node]}.", error.field)


def _with_rewrites(plan: Plan, original: Graph, trial: Trial, reasons: dict[str, str]) -> Plan:
    positions = {node.name: position for position, node in enumerate(original.nodes)}
    chosen = sorted(trial.choice, key=lambda offer: positions[offer.nodes[0].name])
    done = {node.name for offer in chosen for node in offer.nodes}
    rewrites = [
        Rewrite(
            rule="+".join(offer.expansion.rules),
            nodes=[node.name for node in offer.nodes],
            ops=[node.op for node in offer.nodes],
            new_nodes=[trial.problem.nodes[node].name for _, node in trial.places(offer)],
            max_error=offer.expansion.max_error,
        )
        for offer in chosen
    ]
    left = sorted(reasons.keys() - done, key=positions.__getitem__)
    warnings = list(plan.warnings)
    if unchecked := [offer.nodes[0].name for offer in chosen if not offer.expansion.is_checked]:
        warnings.append(
            f"{counted(len(unchecked), 'rewrite')} could not be run alone to be checked: {listed(unchecked)}. "
            "Run partita verify."
        )
    if guessed := [offer.nodes[0].name for offer in chosen if ESTIMATED in offer.expansion.rules]:
        warnings.append(
            f"The new tensors of {counted(len(guessed), 'quantized operator')} ({listed(guessed)}) have scales from "
            "seeded inputs, not from calibration, so real data can give a larger error than max_error. "
            "Run partita verify with real inputs, or quantize the model after rewriting it."
        )
    skipped = [SkippedRewrite(node=name, reason=reasons[name]) for name in left]
    return plan.model_copy(update={"rewrites": rewrites, "skipped_rewrites": skipped, "warnings": warnings})
