"""Mapping blocks on a Dask cluster."""

import asyncio
import logging
import math
import os
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, Nanny, Scheduler, SpecCluster, Worker
from distributed.comm import CommClosedError

from pvlight.errors import InputError, PvlightError, warn_each
from pvlight.geo.raster import forget_cached
from pvlight.inference.allocator import keep_freed_memory
from pvlight.mapping.blocks import Block, in_squares
from pvlight.mapping.worker import Advance, BlockResult, Plan, map_blocks

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _POLL_SECONDS = 10, 1
# A job that has lost all its workers waits this long for one. A restart takes half of it on a busy machine.
_LOST_SECONDS = 45
# Tiles on the border of a task's square are predicted twice, and its blocks are saved only once all are done.
_MAX_SQUARE = 4


def map_on_cluster(
    plan: Plan, blocks: Sequence[Block], advance: Advance, workers: int | None, scheduler: str | None
) -> Iterator[BlockResult]:
    """Map the blocks on the cluster of ``scheduler``, or else on a new one of ``workers`` processes.

    Workers only read, and send their results here. Dask redoes a lost worker's tasks.
    """
    cluster = (
        _joined_cluster(scheduler) if scheduler else _local_cluster(workers or 1, plan.source.torch_device)
    )
    km2 = {block.index: block.km2 for block in blocks}
    try:
        with cluster as client:
            for result in _results(client, replace(plan, source=plan.source.for_workers()), blocks):
                yield result
                advance(km2[result.index])
    except KilledWorker as error:
        raise PvlightError(
            "One block made several workers die, most likely for want of memory. Use fewer workers or a "
            "smaller --block-size."
        ) from error
    except (OSError, CancelledError) as error:
        if not _is_disconnection(error):
            raise
        raise PvlightError("The scheduler is gone. Start it again; the same command then goes on.") from error


@contextmanager
def _local_cluster(workers: int, device: str | None) -> Iterator[Client]:
    """Start processes that share this machine's cores or, on the device CUDA, have one GPU each."""
    gpus = 0
    if device:
        from pvlight.models.devices import count_gpus  # A mask or an ONNX model loads no torch.

        gpus = count_gpus(device)
    if 0 < gpus < workers:
        log.info("Starting %d workers, one for each GPU.", gpus)
    workers = min(workers, gpus or workers)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], max(1, CPU_COUNT // workers))
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    options = here | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    environments = [{"CUDA_VISIBLE_DEVICES": visible[number]} if gpus else {} for number in range(workers)]
    nannies = {
        number: {"cls": Nanny, "options": options | {"env": env}} for number, env in enumerate(environments)
    }
    settings: dict[str, Any] = {f"distributed.nanny.pre-spawn-environ.{key}": n for key, n in threads.items()}
    settings["distributed.deploy.lost-worker-timeout"] = _LOST_SECONDS  # Dask would give up a slow restart.
    cluster = partial(
        SpecCluster, nannies, {"cls": Scheduler, "options": here}, silence_logs=logging.CRITICAL
    )
    with _environment_restored(), dask.config.set(settings), ExitStack() as stack:
        with ThreadPoolExecutor(1, initializer=_block_interrupts) as starter:
            started = starter.submit(lambda: stack.enter_context(cluster())).result()
        client = stack.enter_context(Client(started, set_as_default=False))
        if device:  # These processes are pvlight's own, unlike those of a cluster that it joins.
            client.run(keep_freed_memory)
        yield client


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Undo the variables that Dask sets in this process, for its workers to inherit."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _block_interrupts() -> None:
    """Keep Ctrl-C from this thread and the workers that it starts, for the caller to close them in order."""
    if hasattr(signal, "pthread_sigmask"):  # Windows has none.
        resource_tracker.ensure_running()  # Starting it later would lift the block.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


@contextmanager
def _joined_cluster(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, and give the address "
            "it prints."
        ) from error
    with client:
        if not client.nthreads():
            log.info("Waiting for a worker. Start one with `dask worker %s --nthreads 1`.", address)
        yield client


class _Crew:
    """The workers that can do a job. Each is checked as it joins, and only those that pass are given tasks.

    Attributes:
        resource: The name of the Dask resource that those workers have, and that the job's tasks ask for.
        has_newcomer: A worker passed its check in the last call of ``threads``.
    """

    def __init__(self, client: Client, plan: Plan, block: Block) -> None:
        self._client, self.resource = client, f"pvlight-{uuid4()}"
        self._arguments = self.resource, version("pvlight"), plan, block
        self._refused: set[str] = set()
        present = list(client.nthreads())
        refusals = self._check(present)
        if refusals and len(refusals) == len(present):
            raise InputError(refusals[0])
        warn_each(refusals)

    def threads(self) -> int:
        """Count the threads that can work, and check the workers that have joined or come back."""
        # A worker that returns at its old address has lost the resource, so only that can tell.
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        enlisted = {address: one for address, one in workers.items() if self.resource in one["resources"]}
        self._refused &= workers.keys()
        warn_each(self._check(list(workers.keys() - enlisted.keys() - self._refused)))
        return sum(one["nthreads"] for one in enlisted.values())

    def _check(self, workers: list[str]) -> list[str]:
        self.has_newcomer = False
        if not workers:
            return []
        replies = self._client.run(_enlist, *self._arguments, workers=workers, on_error="return")
        # One that cannot be reached has died meanwhile, and is checked again if it returns.
        faults = {worker: one for worker, one in replies.items() if one and not _is_disconnection(one)}
        self._refused |= faults.keys()
        self.has_newcomer = None in replies.values()
        return [
            f"The worker {worker} is not used. It needs pvlight {version('pvlight')}, and the same files at "
            f"the same paths: {fault}"
            for worker, fault in faults.items()
        ]


def _is_disconnection(error: BaseException) -> bool:
    # Dask reports a connection that it cannot make as a plain OSError, caused by that of the last try.
    return any(isinstance(one, CommClosedError | CancelledError) for one in (error, error.__cause__))


async def _enlist(resource: str, wanted_version: str, plan: Plan, block: Block, dask_worker: Worker) -> None:
    """Give the worker the job's ``resource``, or raise the reason why it cannot do the job."""
    if version("pvlight") != wanted_version:
        raise InputError(f"it has pvlight {version('pvlight')}.")
    files = [sheet.path for sheet in block.sheets if isinstance(sheet.path, Path)]
    if files and not any(file.exists() for file in files):
        raise InputError(f"it does not find {files[0]}.")
    await dask_worker.loop.run_in_executor(dask_worker.executor, plan.source.start, [block])
    await dask_worker.set_resources(**{resource: dask_worker.state.nthreads})


def _task(plan: Plan, blocks: Sequence[Block]) -> list[BlockResult]:
    for source in {sheet.source for block in blocks for sheet in block.sheets}:
        forget_cached(source)  # The worker may have read another version of it for an earlier job.
    return list(map_blocks(plan, blocks))


async def _fetched(task: Future) -> list[BlockResult]:
    return await task


class _Submitted:
    """A square of blocks on the cluster, and its ``results`` on their way here."""

    def __init__(self, client: Client, plan: Plan, square: Sequence[Block], resource: str) -> None:
        self.square, key = list(square), f"map-blocks-{uuid4()}"
        self.task = client.submit(partial(_task, plan, square), key=key, resources={resource: 1})
        # `task.result()` would never return if the last worker died with the result.
        loop: Any = client.loop
        self.results = asyncio.run_coroutine_threadsafe(_fetched(self.task), loop.asyncio_loop)


def _stranded(client: Client, running: Sequence[_Submitted]) -> list[_Submitted]:
    """Return the tasks that no worker has. Dask does not give them to one that gains the resource later."""
    assigned = {key for keys in client.processing().values() for key in keys}
    return [one for one in running if one.task.key not in assigned and not one.task.done()]


def _results(client: Client, plan: Plan, blocks: Sequence[Block]) -> Iterator[BlockResult]:
    crew = _Crew(client, plan, blocks[0])
    while not client.nthreads():  # A scheduler may be started long before its workers.
        time.sleep(_POLL_SECONDS)
    # Each thread gets several tasks, so that none waits long for the last.
    side = max(1, min(math.isqrt(len(blocks) // (4 * max(1, crew.threads()))), _MAX_SQUARE))
    waiting = deque(in_squares(blocks, side))
    running: list[_Submitted] = []
    staffed_at = time.monotonic()
    while waiting or running:
        threads = crew.threads()
        if threads or crew.has_newcomer:
            staffed_at = time.monotonic()
        for one in _stranded(client, running) if crew.has_newcomer else []:
            one.task.cancel()
            running.remove(one)
            waiting.appendleft(one.square)
        # Only a few tasks are submitted at a time, so that results cannot pile up on the workers.
        while waiting and len(running) < 3 * max(1, threads):
            running.append(_Submitted(client, plan, waiting.popleft(), crew.resource))
        done, _ = wait([one.results for one in running], _POLL_SECONDS, FIRST_COMPLETED)
        running = [one for one in running if one.results not in done]
        for results in done:
            yield from results.result()
        if not (done or threads) and time.monotonic() - staffed_at > _LOST_SECONDS:
            raise PvlightError(
                f"No worker has been at hand for {_LOST_SECONDS} s. The finished blocks are saved, and the "
                "same command goes on from them once there are workers."
            )
