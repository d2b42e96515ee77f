"""The driver. It submits each request's subgraphs as actor calls joined by references, and Ray does the rest."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from partita.basics.errors import InputError, PartitaError, RunError, quoted
from partita.bundles.bundle import Bundle
from partita.execution.engine import EngineOptions, check_wanted, closed_error
from partita.execution.outsized_requests import OutsizedRequests, size_of
from partita.execution.piece_bindings import Bindings, bindings_of, state_indexes, with_state_on_devices
from partita.execution.piece_settings import piece_settings, with_threads
from partita.execution.ray_engine.cluster import connected, cores_of_a_node, reserved
from partita.execution.ray_engine.instance_actor import ActorSpec, InstanceActor, StateHandle
from partita.execution.ray_engine.tensor_batches import TensorBatch, batches_of, caller_number
from partita.execution.run_settings import instance_named
from partita.runtime.runtime_settings import device_memory
from partita.runtime.sessions import cause_of

# Finite, so that a piece which crashes its process every time ends in an error.
MAX_RETRIES = 4
# Files go into the object store in chunks. A larger chunk takes more of the driver's memory, and fewer objects.
_CHUNK_BYTES = 32 * 2**20
# How soon a waiting caller sees that it was cancelled. Each look is a call into Ray.
_POLL_SECONDS = 0.25


class _RayRequest:
    def __init__(self, engine: "RayEngine", number: int, variant: int, spans: list[Any], outputs: list[Any]) -> None:
        self.engine = engine
        self.number, self.variant = number, variant
        self.spans = spans
        self.outputs = outputs

    def done(self) -> bool:
        return self.engine.has_ended(self.spans, 0)

    def result(self) -> Sequence[Any]:
        return self.engine.fetch(self)

    def cancel(self) -> None:
        """Ray can't interrupt an actor's call, so the request runs to its end, and its outputs are dropped."""
        self.outputs = []


class RayEngine:
    def __init__(self, bundle: Bundle, options: EngineOptions, address: str | None) -> None:
        plan = self._plan = bundle.plan
        self._options = options
        self._subgraphs, self._batches = plan.all_subgraphs, list[TensorBatch]()
        self._numbers: list[range] = []
        """The numbers of each variant's subgraphs."""
        for variant, each in enumerate(plan.by_variant().values()):
            first = sum(map(len, self._numbers))
            self._numbers.append(range(first, first + len(each.subgraphs)))
            self._batches += batches_of(each, first, caller_number(variant))
        self._outsized = [OutsizedRequests(each) for each in plan.by_variant().values()]
        self._state_instances = {each.device for each in plan.state if each.device}
        indexes = zip(state_indexes(plan), plan.state, strict=True)
        self._state_inputs = {index: (each, plan.inputs.index(each.input)) for index, each in indexes if each.device}
        self._written: dict[int, list[int]] = defaultdict(list)
        self._read: dict[int, list[int]] = defaultdict(list)
        for position, batch in enumerate(self._batches):
            self._written[batch.writer].append(position)
            for reader in batch.readers:
                self._read[reader].append(position)
        self._admission = threading.Lock()
        self._under_way: deque[tuple[list[Any], int]] = deque()
        """The spans and the `in_flight` of each request that may still be running."""
        self._submitted = 0
        self._state = threading.Condition()
        self._callers = 0
        self._closed = False
        self._instance_of: dict[str | None, str] = {}
        custom = {instance.name: instance.resources for instance in plan.instances}
        needs = {name: {"CPU": each.threads or 1, **custom.get(name, {})} for name, each in options.runtimes.items()}
        with ExitStack() as stack:
            stack.enter_context(connected(address, needs))
            group = stack.enter_context(reserved(needs))
            # The driver holds them, so that a restarted actor finds its files again.
            self._specs = {name: [ray.put(spec)] for name, spec in self._actor_specs(bundle).items()}
            actors = {name: _started(need, group, position) for position, (name, need) in enumerate(needs.items())}
            with self._calling_ray():
                self._instance_of = {ray.get(actor.actor_id.remote()): name for name, actor in actors.items()}
                _raise_faults(ray.get([actor.load.remote(self._specs[name]) for name, actor in actors.items()]))
                self.declined = [each for actor in actors.values() for each in ray.get(actor.declined.remote())]
            # A call refers to its actor only weakly.
            self._actors = actors
            self._calls = [
                self._actors[subgraph.device].run.options(num_returns=1 + len(self._written[number]))
                for number, subgraph in enumerate(self._subgraphs)
            ]
            self._resources = stack.pop_all()

    def run(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        return self.fetch(self.submit(inputs, variant, in_flight, cancel), cancel)

    def step(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        request = self.submit(inputs, variant, in_flight, cancel, keeps_state=True)
        try:
            made = [*self.fetch(request, cancel), *[None] * len(self._plan.state)]
        except BaseException:
            # After Ctrl-C or `cancel`, the step is still running.
            self._release(request.number, request.spans)
            raise
        for index, (state, position) in self._state_inputs.items():
            if state.output is None:
                made[-index - 1] = StateHandle(str(state.device), request.number, index, inputs[position].shape)
        return made

    def copied(self, state: Mapping[str, Any]) -> dict[str, Any]:
        found = dict(state)
        with self._calling_ray():
            for instance in self._state_instances:
                own = {
                    name: each
                    for name, each in state.items()
                    if isinstance(each, StateHandle) and each.instance == instance
                }
                fetched = ray.get(self._actors[instance].copied.remote(own))
                _raise_faults([fetched])
                found |= fetched
            return {name: _owned(value) for name, value in found.items()}

    def release(self, state: Mapping[str, Any]) -> None:
        for step in {each.step for each in state.values() if isinstance(each, StateHandle)}:
            self._release(step, ())

    def _release(self, step: int, after: Sequence[Any]) -> None:
        # Closing the engine has freed it all.
        with suppress(RunError), self._calling_ray():
            for instance in self._state_instances:
                self._actors[instance].release.remote(step, *after)

    def submit(
        self,
        inputs: Sequence[Any],
        variant: int,
        in_flight: int,
        cancel: Event | None = None,
        keeps_state: bool = False,
    ) -> _RayRequest:
        with self._admission, self._calling_ray():
            check_wanted(cancel)
            while len(self._under_way) >= min([in_flight, *(most for _, most in self._under_way)]):
                if self.has_ended(self._under_way[0][0], _POLL_SECONDS):
                    self._under_way.popleft()
                check_wanted(cancel)
            objects: dict[int, Any] = {}
            step = self._submitted if keeps_state else None
            # Taken first: a step that is interrupted here must not share its number with the next.
            self._submitted += 1
            for position in self._written[caller_number(variant)]:
                batch = self._batches[position]
                values = {index: inputs[-index - 1] for index in batch.indexes}
                objects[position] = values if len(batch.readers) == 1 else ray.put(values)
            releases_memory = self._outsized[variant].should_release(size_of(inputs))
            spans: list[Any] = []
            last_in_lane: dict[str, list[Any]] = {}
            for number in self._numbers[variant]:
                subgraph, call = self._subgraphs[number], self._calls[number]
                lane = subgraph.device if self._options.overlapped else ""
                given = [objects[position] for position in self._read[number]]
                given += last_in_lane.get(lane, ())
                returned = call.remote(self._specs[subgraph.device], number, step, releases_memory, *given)
                span, *made = returned if self._written[number] else [returned]
                objects.update(zip(self._written[number], made, strict=True))
                spans.append(span)
                last_in_lane[lane] = [span]
            self._under_way.append((spans, in_flight))
            outputs = [objects[position] for position in self._read[caller_number(variant)]]
            return _RayRequest(self, self._submitted - 1, variant, spans, outputs)

    def has_ended(self, spans: list[Any], seconds: float) -> bool:
        with self._calling_ray():
            return not ray.wait(spans, num_returns=len(spans), timeout=seconds)[1]

    def fetch(self, request: _RayRequest, cancel: Event | None = None) -> list[Any]:
        while not self.has_ended(request.spans, _POLL_SECONDS):
            check_wanted(cancel)
        with self._calling_ray():
            fetched = ray.get(request.spans + request.outputs)
            _raise_faults(fetched)
            times, batches = fetched[: len(request.spans)], fetched[len(request.spans) :]
            values = {index: _owned(value) for batch in batches for index, value in batch.items()}
        if self._options.record:
            for number, (start, end) in zip(self._numbers[request.variant], times, strict=True):
                self._options.record(request.number, number, start, end)
        return [values[-position - 1] for position in range(len(self._plan.outputs))]

    def close(self) -> None:
        with self._state:
            self._closed = True
            # Ray must not be shut down under a thread that is inside it.
            self._state.wait_for(lambda: not self._callers, timeout=10)
        self._under_way.clear()
        self._specs, self._calls, self._actors = {}, [], {}
        # Removing the placement group ends its actors.
        self._resources.close()

    @contextmanager
    def _calling_ray(self) -> Iterator[None]:
        with self._state:
            # Without a connection, any call would start a new Ray.
            if self._closed or not ray.is_initialized():
                raise closed_error()
            self._callers += 1
        try:
            yield
        except RayError as error:
            raise self._explained(error) from None
        finally:
            with self._state:
                self._callers -= 1
                self._state.notify_all()

    def _explained(self, error: BaseException) -> RunError:
        while isinstance(cause := getattr(error, "cause", None), BaseException):
            error = cause
        if name := self._instance_of.get(getattr(error, "actor_id", None)):
            message = f"The Ray actor of {quoted(name)} died, and restarts didn't help: {cause_of(error)}"
            return RunError("actor-died", message)
        return RunError("ray-failed", f"Ray failed: {cause_of(error)} Does every node have this version of Partita?")

    def _actor_specs(self, bundle: Bundle) -> dict[str, ActorSpec]:
        plan, options = self._plan, self._options
        runtimes = with_threads(plan, options.runtimes, cores_of_a_node(), options.in_flight, options.overlapped)
        stored = cache(_stored)
        libraries = {f"library{n}/{Path(path).name}": stored(Path(path)) for n, path in enumerate(options.custom_ops)}
        settings = piece_settings(plan, is_seeded=options.is_seeded, keeps_limits=options.keeps_limits)
        with_memory = {name for name, runtime in options.runtimes.items() if device_memory(runtime.provider)}
        bindings: list[Bindings] = []
        for variant in plan.by_variant().values():
            bindings += with_state_on_devices(variant, bindings_of(variant, ()), with_memory)
        specs = {}
        for name, runtime in runtimes.items():
            own = {number: subgraph for number, subgraph in enumerate(self._subgraphs) if subgraph.device == name}
            names = [file for subgraph in own.values() for file in (str(subgraph.file), *subgraph.data_files)]
            state = {index: -at - 1 for index, (each, at) in self._state_inputs.items() if each.device == name}
            instance = instance_named(plan, name)
            if instance.resources.get("GPU"):
                # Ray shows the actor only its own GPU, so the instance's number must not choose another.
                runtime = runtime.model_copy(update={"options": instance.runtime.options})
            specs[name] = ActorSpec(
                instance=instance,
                runtime=runtime,
                settings=settings,
                subgraphs=own,
                batches={number: [self._batches[at].indexes for at in self._written[number]] for number in own},
                files={file: stored(bundle.folder / file) for file in names} | libraries,
                custom_ops=list(libraries),
                bindings={number: bindings[number] for number in own},
                state=state,
                unchanging=frozenset(index for index in state if self._state_inputs[index][0].output is None),
            )
        return specs


def _stored(path: Path) -> list[Any]:
    """The file in the object store, in chunks. As arrays, they are read from there without a copy."""
    try:
        with path.open("rb") as file:
            return [ray.put(np.frombuffer(chunk, np.uint8)) for chunk in iter(lambda: file.read(_CHUNK_BYTES), b"")]
    except OSError as error:
        raise InputError("unreadable-file", f"Can't read {quoted(str(path))}: {error.strerror}.") from None


def _started(need: dict[str, float], group: Any, position: int) -> Any:
    custom = dict(need)
    return (
        ray.remote(InstanceActor)
        .options(
            num_cpus=custom.pop("CPU"),
            num_gpus=custom.pop("GPU", None),
            memory=custom.pop("memory", None),
            resources=custom,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, position),
            max_restarts=-1,
            max_task_retries=MAX_RETRIES,
            # In a plan that returns to a device, a call that waits for its inputs must not hold up the next request.
            allow_out_of_order_execution=True,
        )
        .remote()
    )


def _raise_faults(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, PartitaError):
            raise value


def _owned(value: Any) -> Any:
    """A copy for the caller. A fetched array is a read-only view of the object store, which ends with the cluster."""
    if isinstance(value, list):
        return [_owned(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value
