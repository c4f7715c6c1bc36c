"""Calibration records inside a checkpoint, each bound to the weights that it was fitted to."""

from collections.abc import Iterable
from contextlib import suppress

from pvlight import formats
from pvlight.calibration.record import CalibrationRecord
from pvlight.checkpoints.io import Checkpoint, fingerprint, read_checkpoint
from pvlight.checkpoints.onnx_file import OnnxFile
from pvlight.checkpoints.storage import is_onnx
from pvlight.errors import InputError, NotCalibratedError
from pvlight.files import PathLike

RECORDS_KEY = "pvlight_calibration"
_CURE = (
    "To get one, run `pvlight calibrate DATA CHECKPOINT OUT`, "
    "or call Trainer.validate with a CalibrationCallback and then Trainer.save_checkpoint."
)


def store_records(
    checkpoint: Checkpoint,
    records: Iterable[CalibrationRecord],
    *,
    tta: str | None = None,
    none_because: str | None = None,
) -> None:
    """Replace the checkpoint's records.

    Args:
        tta: The TTA mode that later jobs use by default.
        none_because: The reason to report to the user if there are no records.
    """
    by_mode = {record.tta: record.to_dict() for record in records}
    checkpoint[RECORDS_KEY] = formats.RECORD_SET.stamp(
        {"records": by_mode, "tta": tta, "none_because": none_because}
    )


def stored_tta(checkpoint: Checkpoint) -> str | None:
    """Return the TTA mode that was calibrated last. Call this only after ``stored_records`` has succeeded."""
    return checkpoint[RECORDS_KEY].get("tta")


def stored_head(checkpoint: Checkpoint) -> tuple[str, int] | None:
    """Return the task and the number of channels that the checkpoint's records name, if it has any."""
    with suppress(AttributeError, KeyError, TypeError):
        for record in checkpoint[RECORDS_KEY]["records"].values():
            return record.get("task", "binary"), record.get("channels", 1)
    return None


def stored_records(checkpoint: Checkpoint) -> dict[str, CalibrationRecord]:
    """Return the records that match the checkpoint's weights, by TTA mode. Raise if there are none."""
    if RECORDS_KEY not in checkpoint:
        if "pytorch-lightning_version" in checkpoint and "optimizer_states" not in checkpoint:
            raise _not_calibrated("it was saved with weights only, which skips every callback")
        raise _not_calibrated("it was not saved by a Trainer with a CalibrationCallback")
    try:
        entry = formats.RECORD_SET.migrate(checkpoint[RECORDS_KEY])
        records = [CalibrationRecord.from_dict(stored) for stored in entry["records"].values()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint's calibration cannot be read: {str(error).rstrip('.')}. "
            "`pvlight calibrate DATA CHECKPOINT OUT` fits a new one."
        ) from error
    if not records:
        raise _not_calibrated(entry.get("none_because") or "none was fitted")
    weights = fingerprint(checkpoint.get("state_dict", {}))
    if current := {record.tta: record for record in records if record.fingerprint == weights}:
        return current
    raise _not_calibrated("its weights were changed after the record was fitted")


def load_calibration(path: PathLike, tta: str = "none", trust: bool = False) -> CalibrationRecord:
    """Read the calibration record from a checkpoint.

    A record is returned only if it was fitted to exactly the weights that the checkpoint holds.

    Args:
        path: A checkpoint that was saved with a `CalibrationCallback`, or by `pvlight calibrate`, or an
            `.onnx` file from `pvlight export`. It may be a URL that fsspec opens, such as
            `s3://bucket/best.ckpt`.
        tta: The test-time augmentation that your logits are computed with: `none`, `flips`, `rot4` or `d4`.
            Each mode has its own record, and the callback's is `none`.
        trust: Whether to open a file that holds pickled objects, which can run code.

    Returns:
        The record, whose `probabilities` and `mask` apply the calibration to raw logits of any shape.

    Raises:
        NotCalibratedError: If there is no record for these weights and this mode. The message says why.
        InputError: If the file is missing or damaged, or holds pickled objects and is not trusted.

    Examples:
        >>> import torch
        >>> from pvlight import load_calibration
        >>> record = load_calibration("best.ckpt", tta="d4")
        >>> record.tta, record.tile_size
        ('d4', 64)
        >>> record.probabilities(torch.zeros(2, 64, 64)).shape
        torch.Size([2, 64, 64])
    """
    records = OnnxFile.read(path).records if is_onnx(path) else stored_records(read_checkpoint(path, trust))
    if tta not in records:
        others = f", only for {', '.join(records)}" if records else ""
        raise NotCalibratedError(
            f"The checkpoint has no calibration record for tta={tta!r}{others}. "
            "`pvlight calibrate DATA CHECKPOINT OUT --tta MODE` fits one for none, flips, rot4 or d4."
        )
    return records[tta]


def _not_calibrated(reason: str) -> NotCalibratedError:
    return NotCalibratedError(f"The checkpoint has no calibration record, because {reason}. {_CURE}")
