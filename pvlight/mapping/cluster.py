"""Mapping blocks on a Dask cluster."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import islice
from typing import Any
from uuid import uuid4

import dask
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster, as_completed
from distributed.comm import CommClosedError

from pvlight.errors import InputError, PvlightError
from pvlight.inference.allocator import keep_freed_memory
from pvlight.mapping.blocks import Block, in_squares
from pvlight.mapping.sources import Advance
from pvlight.mapping.work import BlockResult, Plan, map_blocks

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
# Tiles on the border of a task's square are predicted twice, and its blocks are saved only once all are done.
_MAX_SQUARE = 4


@contextmanager
def local_cluster(workers: int, device: str | None) -> Iterator[Client]:
    """Start processes that share this machine's cores or, on the device CUDA, have one GPU each."""
    gpus = 0
    if device:
        from pvlight.models.devices import count_gpus  # Mapping a mask loads no torch.

        gpus = count_gpus(device)
    if 0 < gpus < workers:
        log.info("Starting %d workers, one for each GPU.", gpus)
    workers = min(workers, gpus or workers)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], max(1, CPU_COUNT // workers))
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    nannies = {
        number: {
            "cls": Nanny,
            "options": here
            | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
            | {"env": {"CUDA_VISIBLE_DEVICES": visible[number]} if gpus else {}},
        }
        for number in range(workers)
    }
    settings: dict[str, Any] = {f"distributed.nanny.pre-spawn-environ.{key}": n for key, n in threads.items()}
    with (
        dask.config.set(settings),
        SpecCluster(nannies, {"cls": Scheduler, "options": here}, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def joined_cluster(address: str) -> Iterator[Client]:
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
            client.wait_for_workers(1)
        for worker, theirs in client.run(version, "pvlight", on_error="return").items():
            if theirs != (ours := version("pvlight")):
                raise InputError(f"The worker {worker} does not have pvlight {ours}. Install that there.")
        yield client


def _task(plan: Plan, blocks: Sequence[Block]) -> list[BlockResult]:
    results: list[BlockResult] = []
    if plan.source.tile_size:
        keep_freed_memory()
    map_blocks(plan, blocks, results.append)
    return results


def map_on_cluster(
    cluster: AbstractContextManager[Client],
    plan: Plan,
    blocks: Sequence[Block],
    deliver: Callable[[BlockResult], object],
    advance: Advance,
) -> None:
    """Map the blocks. Workers only read, and send their results here. Dask redoes a lost worker's tasks."""
    km2 = {block.index: block.km2 for block in blocks}
    try:
        with cluster as client:
            for result in _results(client, replace(plan, source=plan.source.for_workers()), blocks):
                deliver(result)
                advance(km2[result.index])
    except KilledWorker as error:
        raise PvlightError(
            "One block made several workers die, most likely for want of memory. Use fewer workers or a "
            "smaller --block-size."
        ) from error
    except (OSError, CancelledError) as error:
        # Dask reports a connection that it cannot make as a plain OSError, caused by that of the last try.
        if not any(isinstance(one, CommClosedError | CancelledError) for one in (error, error.__cause__)):
            raise
        raise PvlightError("The scheduler is gone. Start it again; the same command then goes on.") from error


def _results(client: Client, plan: Plan, blocks: Sequence[Block]) -> Iterator[BlockResult]:
    def threads() -> int:
        return max(1, sum(client.nthreads().values()))

    # Each thread gets several tasks, so that none waits long for the last.
    side = max(1, min(math.isqrt(len(blocks) // (4 * threads())), _MAX_SQUARE))
    squares, running = iter(in_squares(blocks, side)), as_completed(loop=client.loop)
    while True:
        # Only a few tasks are submitted at a time, so that results cannot pile up on the workers.
        for square in islice(squares, max(0, 3 * threads() - running.count())):
            running.add(client.submit(partial(_task, plan, square), key=f"map-blocks-{uuid4()}"))
        if running.is_empty():
            return
        yield from next(running).result()
