"""Fitting a calibration record to batches of logits, without a Trainer."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pvlight.calibration.choice import AUTO, Choice
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.tallies import Tally
from pvlight.calibration.tasks import FitOptions, listed_names
from pvlight.calibration.tensors import IgnoreIndex, Ranks, plain_tensor
from pvlight.errors import InputError

log = logging.getLogger(__name__)


def fit_calibration(
    batches: Iterable[tuple[Any, Any]],
    task: Literal["binary", "multiclass", "multilabel"] | None = None,
    *,
    method: str = AUTO,
    ignore_index: IgnoreIndex = None,
    class_names: Sequence[str] | None = None,
    target_recall: float | None = None,
) -> CalibrationRecord:
    """Fit a calibration to batches of logits, in one pass and in fixed memory.

    It is the fit that `CalibrationCallback` makes of the same batches. It uses only this process's batches,
    even under DDP. The record knows nothing of the network, so it names no weights, TTA mode or tile size.

    Args:
        batches: Any iterable of pairs `(logits, target)`, as tensors on any device or as arrays. The first
            axis is the images. Keep neighbouring images together, as an unshuffled loader does.
        task: As for `CalibrationCallback`, which also gives each task's shapes.
        method: As for `CalibrationCallback`.
        ignore_index: A label, or a list of labels, whose pixels are not counted.
        class_names: A name for each class or label, to be stored in the record.
        target_recall: As for `CalibrationCallback`.

    Returns:
        The record. Its `to_dict` gives plain values for JSON, and `CalibrationRecord.from_dict` reads them.

    Examples:
        >>> import torch, pvlight
        >>> logits, target = torch.tensor([[4.0] * 4 + [-4.0] * 4]), torch.tensor([[1, 1, 1, 0, 0, 0, 0, 1]])
        >>> record = pvlight.fit_calibration([(logits, target)] * 5, task="binary")
        >>> record.method, round(record.temperature, 2)
        ('temperature', 3.64)
    """
    options = FitOptions(task, method, ignore_index, listed_names(class_names), target_recall)
    tally: Tally | None = None
    channels = 0
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            items = f" of {len(batch)} items" if isinstance(batch, tuple | list) else ""
            raise InputError(
                f"Each batch must be a pair (logits, target), but one is a {type(batch).__name__}{items}. "
                "For a single batch, pass [(logits, target)]."
            )
        logits, target = map(plain_tensor, batch)
        if tally is None:
            channels = options.first_batch(logits, target)
            tally = options.new_tally(channels, Ranks(together=False), logits.device, known=[])
        logits, target, _ = options.shaped(logits, target.to(logits.device), channels)
        tally.update(logits, target)
    if tally is None:
        raise InputError("There were no batches. A generator gives its batches only once.")
    tally.finish()
    record = tally.fit(
        method, fingerprint="", tta=None, tile_size=None, gsd=None, class_names=options.class_names
    )
    if record.chosen_because:
        log.info("%s", Choice(record.method, record.chosen_because))
    return record
