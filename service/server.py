"""Runs the server until SIGTERM or Ctrl-C, and then lets the running requests and jobs finish."""

import asyncio
import math
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import uvicorn

from partita.basics.heap import trim_heap
from partita.service.app import build_app
from partita.service.http.connections import KEEP_ALIVE_S, connection_class
from partita.service.http.context import Service
from partita.service.jobs.backend import Backend
from partita.service.jobs.checked_requests import RequestLimits, prepare_to_check
from partita.service.jobs.job_queue import Jobs
from partita.service.jobs.plan_task import prepare_to_plan
from partita.service.listener import listen
from partita.service.logs import log, log_as_json
from partita.service.routes.inference_routes import free_idle_sequences, unload_plan
from partita.service.settings import Settings
from partita.service.store.entries import Store
from partita.service.workers.limits import WorkerLimits, usable_memory
from partita.service.workers.pool import Pool

# Every request is parsed before the check for a stored or running plan, so a short --queue must not refuse it there.
# Parsing is quick, so a long queue adds little delay.
_READING_QUEUE = 256
# Enough threads that a few long checksums or syncs leave some for everyone else.
_DISK_THREADS = 32
# How long a cancelled inference gets to stop before its worker is killed. onnxruntime stops a run only between nodes.
# Waiting longer holds the worker up, and a new worker takes about this long to start and load a plan.
_INFERENCE_STOP_S = 2
# How often idle sequences are looked for. More often frees their state sooner, and wakes their workers more.
_IDLE_CHECK_S = 1
# How often the memory of ended transfers goes back to the system. More often makes a busy server fault it in again.
_TRIM_INTERVAL_S = 5


def serve(settings: Settings) -> None:
    with listen(settings) as listener, closing(Store(settings.data_dir, settings.max_store)) as store:
        log_as_json(settings.log_level)
        asyncio.run(_serve(settings, listener, store))


def _backend(settings: Settings, store: Store) -> Backend:
    memory = settings.worker_memory or usable_memory() // 2
    planning = WorkerLimits(settings.plan_timeout, "--plan-timeout", memory)
    inference = WorkerLimits(settings.infer_timeout, "--infer-timeout", memory, _INFERENCE_STOP_S)
    # A worker that holds sequences is not killed for one client's disconnect, since the others would lose their state.
    sequences = replace(inference, stop_seconds=math.inf)
    return Backend(
        store,
        RequestLimits(
            settings.max_nodes, settings.max_instances, settings.max_effort, settings.provider_option, memory
        ),
        planners=Pool("planning", settings.workers, settings.queue, planning, prepare_to_plan),
        runners=Pool("inference", settings.infer_workers, settings.queue, inference),
        readers=Pool("reading", settings.workers, max(settings.queue, _READING_QUEUE), planning, prepare_to_check),
        sequence_runners=[Pool(f"sequences-{n}", 1, settings.queue, sequences) for n in range(settings.infer_workers)],
        analyzers=Pool("analysis", settings.workers, max(settings.queue, _READING_QUEUE), planning),
    )


async def _repeat(seconds: float, chore: Callable[[], object]) -> None:
    while True:
        await asyncio.sleep(seconds)
        chore()


async def _serve(settings: Settings, listener: socket.socket, store: Store) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_DISK_THREADS))
    backend = _backend(settings, store)
    store.on_removal = lambda folder: loop.call_soon_threadsafe(unload_plan, backend, folder)
    jobs = Jobs(backend)
    config = uvicorn.Config(
        build_app(Service(settings, backend, jobs)),
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        http=connection_class(settings),
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=settings.drain_timeout,
    )
    server = uvicorn.Server(config)
    deadline = 0.0

    def stop() -> None:
        nonlocal deadline
        # A second signal stops the wait.
        server.force_exit, server.should_exit = server.should_exit, True
        deadline = time.monotonic() + settings.drain_timeout
        log.info("draining")
        for pool in backend.pools:
            pool.stop_warming()
        jobs.pause_queued()

    def install_signal_handlers() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop)

    install_signal_handlers()
    # uvicorn replaces them with its own, which know nothing of jobs, so install them again once it has started.
    loop.call_soon(install_signal_handlers)
    chores = [
        asyncio.create_task(_repeat(_IDLE_CHECK_S, lambda: free_idle_sequences(backend, settings.sequence_timeout))),
        asyncio.create_task(_repeat(_TRIM_INTERVAL_S, trim_heap)),
    ]
    try:
        backend.readers.warm_up()
        backend.planners.warm_up()
        jobs.resume()
        # --max-store may have been lowered. By now the jobs hold the models that they need.
        store.evict()
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        print(f"Partita is listening on {url}", flush=True)
        log.info("listening", extra={"fields": {"url": url, "data_dir": str(store.root)}})
        await server.serve([listener])
        await jobs.drain(lambda: server.force_exit or time.monotonic() > deadline)
    finally:
        for chore in chores:
            chore.cancel()
        for pool in backend.pools:
            await pool.close()
