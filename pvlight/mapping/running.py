"""Mapping the blocks that are not yet done, in this process or on a cluster, with a progress bar."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

from tqdm import tqdm

from pvlight.errors import InputError, check_range, warn, warn_each
from pvlight.mapping.blocks import Block, in_squares
from pvlight.mapping.mask_source import check_one_pv_value
from pvlight.mapping.sources import Advance, Notes
from pvlight.mapping.store import Store
from pvlight.mapping.work import BlockResult, Plan, map_blocks

log = logging.getLogger(__name__)

MAX_ARRAYS = 5_000_000
# Blocks share their tiles within squares of this side. One row of a square's overlaps is in memory.
_SQUARE = 32
_BAR = "Mapping: {percentage:3.0f}%|{bar}| {n:,.%df} of {total:,.%df} km², {elapsed} gone, {remaining} left"

Runner = Callable[[Plan, Sequence[Block], Callable[[BlockResult], object], Advance], None]


def map_here(
    plan: Plan, blocks: Sequence[Block], deliver: Callable[[BlockResult], object], advance: Advance
) -> None:
    map_blocks(plan, [block for square in in_squares(blocks, _SQUARE) for block in square], deliver, advance)


def check_runner(workers: int | None, scheduler: str | None) -> None:
    check_range("--workers", workers, 1, 256)
    if workers and scheduler:
        raise InputError("--workers starts a cluster and --scheduler joins one. Give only one.")
    if (workers or scheduler) and not find_spec("distributed"):
        raise InputError("--workers and --scheduler need Dask. Install it with `pip install distributed`.")


def _choose_runner(workers: int | None, scheduler: str | None, plan: Plan) -> Runner:
    if not (workers or scheduler):
        return map_here
    from pvlight.mapping.cluster import joined_cluster, local_cluster, map_on_cluster

    cluster = (
        joined_cluster(scheduler) if scheduler else local_cluster(workers or 1, plan.source.torch_device)
    )
    return partial(map_on_cluster, cluster)


def complete(store: Store, plan: Plan, workers: int | None, scheduler: str | None) -> list[Notes]:
    """Map and save the blocks that the store lacks, and return the notes of all blocks."""
    blocks, runner = store.blocks, _choose_runner(workers, scheduler, plan)
    notes = {block.index: one for block in blocks if (one := store.notes(block))}
    if other := len(store) - len(notes):
        log.info("%d saved blocks belong to another input, checkpoint or setting, and are not used.", other)
    # A block with an unreadable sheet is tried again.
    notes = {index: one for index, one in notes.items() if not one.faults}
    if notes:
        log.info("Resuming: %d of %d blocks are already done.", len(notes), len(blocks))
    pv_values = {value for one in notes.values() for value in one.pv_values}
    drifts = set(warn_each({one.drift for one in notes.values() if one.drift}))
    arrays = sum(one.arrays for one in notes.values())

    def deliver(result: BlockResult) -> None:
        nonlocal arrays
        pv_values.update(result.notes.pv_values)
        check_one_pv_value(pv_values)
        if (arrays := arrays + result.notes.arrays) > MAX_ARRAYS:
            raise InputError(
                f"There are over {MAX_ARRAYS:,} arrays, the limit. Raise --min-area, or map in parts."
            )
        if (drift := result.notes.drift) and drift not in drifts:  # Each worker's machine may be another.
            drifts.add(drift)
            warn(drift)
        store.save(result)
        notes[result.index] = result.notes

    if todo := [block for block in blocks if block.index not in notes]:
        total, left = (sum(block.km2 for block in some) for some in (blocks, todo))
        layout = _BAR.replace("%d", "4" if total < 0.1 else "2" if total < 100 else "1")
        with tqdm(total=total, initial=total - left, bar_format=layout, smoothing=0, miniters=0) as bar:
            try:
                runner(plan, todo, deliver, lambda km2: bar.update(min(km2, total - bar.n)))
            except KeyboardInterrupt:
                bar.close()
                log.info(
                    "%d of %d blocks are saved. The same command goes on from them.", len(notes), len(blocks)
                )
                raise
    return list(notes.values())
