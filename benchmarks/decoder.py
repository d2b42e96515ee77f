"""A token's time through a sequence, against the whole model's; and what several sequences gain from two stages.

python -m benchmarks.decoder EXPORT_DIR [--past 1024] [--only fixed_cache]

The folder has SmolLM2-135M's model.onnx. docs/decoders.md says how to export it.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

import partita
from examples.text_generation.generate import Tensors, generate
from partita.basics.quantities import counted
from partita.feeds.original_form import original_form
from partita.runtime.sessions import ort, usable_cores
from tests.support.decoders import cache_of, carrying_state
from tests.support.server import Server

_DEVICES = Path(__file__).parents[1] / "examples" / "text_generation" / "devices.yaml"
_TWO_STAGES = [
    {
        "name": "stage",
        "count": 2,
        "ops": "*",
        "gflops": 50,
        "memory_gb_per_s": 10,
        "launch_ms": 0.05,
        "max_subgraphs": 1,
        "runtime": {"threads": 1},
    }
]
_ROUNDS, _TOKENS_A_ROUND = 4, 8
_PROMPT = [42]
# A session's threads spin for a while after it has run, and would slow the next one.
_REST_SECONDS = 0.2


def over_http(server: Server, plan_id: str, state: Tensors, name: int = 1) -> Callable[[Tensors], Tensors]:
    """A sequence's steps through tritonclient. The first starts it, from `state`."""
    client, first = triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=600), [state]

    def run(feed: Tensors) -> Tensors:
        is_start = bool(first)
        inputs = [
            triton.InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for key, array in (feed | (first.pop() if first else {})).items()
        ]
        return {"logits": client.infer(plan_id, inputs, sequence_id=name, sequence_start=is_start).as_numpy("logits")}

    return run


def _token_ms(*generators: Iterator[int], clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """Each one's median. They take turns, and must give the same tokens."""
    tokens: list[list[int]] = [[next(each)] for each in generators]
    seconds: list[list[float]] = [[] for _ in generators]
    for _ in range(_ROUNDS):
        for generator, own, times in zip(generators, tokens, seconds, strict=True):
            time.sleep(_REST_SECONDS)
            for _ in range(_TOKENS_A_ROUND):
                began = clock()
                own.append(next(generator))
                times.append(clock() - began)
    assert all(own == tokens[0] for own in tokens), tokens
    return [1000 * statistics.median(times) for times in seconds]


def one_sequence(model: Path, sizes: dict[str, int], folder: Path) -> None:
    past, bundle = sizes["past_sequence_length"], folder / "three"
    with Server(folder) as server:
        options = {"partitioner": "cost-based", "state": "auto", "assume": sizes}
        plan = partita.partition(model, _DEVICES, server=server.url, out=bundle, **options)
        moved, kept = (sum(getattr(each, key) for each in plan.instances) for key in ("moved_bytes", "state_bytes"))
        print(f"{len(plan.subgraphs)} stages move {moved:,} bytes a token, and keep {kept:,} of state", flush=True)
        state, session = cache_of(plan, past), ort.InferenceSession(model, providers=["CPUExecutionProvider"])
        with partita.Executor.open(bundle) as executor, executor.sequence(state) as sequence:
            runs = carrying_state(session, plan, state), sequence.run, over_http(server, plan.id, state)
            whole, local, remote = _token_ms(*(generate(run, plan.inputs, _PROMPT, past) for run in runs))
    for what, ms, target in (("in process", local, 1.05), ("over HTTP", remote, 1.3)):
        print(f"A token {what}: {ms:.1f} ms / {whole:.1f} ms = {ms / whole:.2f} (target: at most {target})", flush=True)


def fixed_cache(model: Path, sizes: dict[str, int], folder: Path) -> None:
    """The tokens that fill the cache, on one thread in CPU time, and on all cores by the clock."""
    length = sizes["past_sequence_length"]
    past = length - 1 - _ROUNDS * _TOKENS_A_ROUND
    for threads, what, clock in (1, "CPU time", time.process_time), (usable_cores(), "time", time.perf_counter):
        devices = [{"name": "cpu", "ops": "*", "runtime": {"threads": threads}}]
        plan = original_form(partita.partition(model, devices, cache=length, out=folder / "fixed"))
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        state, session = cache_of(plan, past), ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        with partita.Executor.open(folder / "fixed") as executor, executor.sequence(state) as sequence:
            runs = carrying_state(session, plan, state), sequence.run
            whole, fixed = _token_ms(*(generate(run, plan.inputs, _PROMPT, past) for run in runs), clock=clock)
        figures = f"{fixed:.1f} ms / {whole:.1f} ms = {fixed / whole:.2f} (target: at most 1.15)"
        print(f"A token's {what} with a full fixed cache, on {counted(threads, 'thread')}: {figures}", flush=True)


def four_sequences(model: Path, sizes: dict[str, int], folder: Path) -> None:
    past, options = sizes["past_sequence_length"], {"partitioner": "cost-based", "objective": "throughput"}
    with Server(folder) as server:
        options |= {"state": "auto", "assume": sizes, "server": server.url}
        plan = partita.partition(model, _TWO_STAGES, out=folder / "two", **options)
        state = cache_of(plan, past)

        def compare(what: str, sequence: Callable[[int], Callable[[Tensors], Tensors]]) -> None:
            one, four = _tokens_a_second(lambda number: generate(sequence(number), plan.inputs, _PROMPT, past))
            figures = f"{four:.1f} / {one:.1f} tokens/s = {four / one:.2f}"
            print(f"Four sequences on two stages, {what}: {figures} (target: at least 1.6)", flush=True)

        with partita.Executor.open(folder / "two") as executor:
            compare("in process", lambda _: executor.sequence(state).run)
        compare("over HTTP", lambda number: over_http(server, plan.id, state, number))


def _tokens_a_second(generator: Callable[[int], Iterator[int]]) -> tuple[float, float]:
    """With one sequence and with four. A first token, which may have to upload the state, is not timed."""
    with ExitStack() as stack:
        # tritonclient's connection belongs to one thread.
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(4)]
        generators = [thread.submit(generator, number).result() for number, thread in enumerate(threads, 1)]

        def rate(count: int, length: int = _TOKENS_A_ROUND) -> float:
            began = time.perf_counter()
            runs = [threads[at].submit(list, islice(generators[at], length)) for at in range(count)]
            return sum(len(each.result()) for each in runs) / (time.perf_counter() - began)

        rate(4, 1)
        one, four = zip(*[(rate(1), rate(4)) for _ in range(_ROUNDS)], strict=True)
    return statistics.median(one), statistics.median(four)


def main() -> None:
    parts = {each.__name__: each for each in (one_sequence, fixed_cache, four_sequences)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--past", type=int, default=1024)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    sizes = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": arguments.past}
    for part in [parts[arguments.only]] if arguments.only else parts.values():
        with tempfile.TemporaryDirectory(prefix="partita-") as folder:
            part(arguments.export / "model.onnx", sizes, Path(folder))


if __name__ == "__main__":
    main()
