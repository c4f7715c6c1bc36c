"""Calibration records inside a checkpoint, each bound to the weights that it was fitted to."""

from collections.abc import Iterable

from pvlight import formats
from pvlight.calibration.record import CalibrationRecord
from pvlight.checkpoints.io import Checkpoint, fingerprint, read_checkpoint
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
    """Replace the checkpoint's records. ``tta`` is the mode that later jobs take by default."""
    by_mode = {record.tta: record.to_dict() for record in records}
    checkpoint[RECORDS_KEY] = formats.RECORD_SET.stamp(
        {"records": by_mode, "tta": tta, "none_because": none_because}
    )


def stored_tta(checkpoint: Checkpoint) -> str | None:
    """Return the TTA mode that was calibrated last. Call it only once the records have been read."""
    return checkpoint[RECORDS_KEY].get("tta")


def stored_records(checkpoint: Checkpoint) -> dict[str, CalibrationRecord]:
    """The records that belong to the checkpoint's weights, by TTA mode. There is at least one."""
    if RECORDS_KEY not in checkpoint:
        if "pytorch-lightning_version" in checkpoint and "optimizer_states" not in checkpoint:
            raise _none("it was saved with weights only, which skips every callback")
        raise _none("it was not saved by a Trainer with a CalibrationCallback")
    try:
        entry = formats.RECORD_SET.migrate(checkpoint[RECORDS_KEY])
        records = [CalibrationRecord.from_dict(stored) for stored in entry["records"].values()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint's calibration cannot be read: {str(error).rstrip('.')}. "
            "`pvlight calibrate DATA CHECKPOINT OUT` fits a new one."
        ) from error
    if not records:
        raise _none(entry.get("none_because") or "none was fitted")
    weights = fingerprint(checkpoint.get("state_dict", {}))
    if current := {record.tta: record for record in records if record.fingerprint == weights}:
        return current
    raise _none("its weights were changed after the record was fitted")


def load_calibration(path: PathLike, tta: str = "none", trust: bool = False) -> CalibrationRecord:
    """The checkpoint's record for logits computed with the TTA mode ``tta``.

    Args:
        trust: also open a file that holds pickled objects, which can run code.

    Raises:
        NotCalibratedError: if there is none for these weights and this mode. The message says why.
    """
    records = stored_records(read_checkpoint(path, trust))
    if tta not in records:
        raise NotCalibratedError(
            f"The checkpoint has no calibration record for tta={tta!r}, only for {', '.join(records)}. "
            "`pvlight calibrate DATA CHECKPOINT OUT --tta MODE` fits one for none, flips, rot4 or d4."
        )
    return records[tta]


def _none(reason: str) -> NotCalibratedError:
    return NotCalibratedError(f"The checkpoint has no calibration record, because {reason}. {_CURE}")
