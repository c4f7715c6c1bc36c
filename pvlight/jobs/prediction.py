"""From a checkpoint and the user's settings to one way of predicting."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pvlight.audit.fitting import AUTO
from pvlight.capacity.array_fit import ArrayModel
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scalers import SCALERS, Scaler
from pvlight.calibration.thresholds import BEST, OPERATING_POINTS
from pvlight.checkpoints.card import MAX_TILE_SIZE, MIN_TILE_SIZE, ModelCard
from pvlight.checkpoints.io import Checkpoint, file_sha256, read_checkpoint
from pvlight.checkpoints.records import stored_records, stored_tta
from pvlight.errors import InputError, NotCalibratedError, check_choice, check_range, warn
from pvlight.jobs.settings import JobSettings, PredictionSettings
from pvlight.jobs.thresholds import parse_threshold
from pvlight.models.devices import choose_device, choose_dtype
from pvlight.inference.predictor import Predictor
from pvlight.models.segmenter import segmenter_of
from pvlight.inference.tta import ADAPTIVE, VIEWS

# The probability, by the record of one view, at which adaptive TTA looks again. Tuned on the val scenes.
_REAL_CHANCE = 0.2


def check_network_settings(settings: JobSettings, fits: bool) -> tuple[torch.device, torch.dtype]:
    """Refuse a wrong setting of how the network runs, and return where and in what precision it will."""
    if settings.method == AUTO and not fits:
        raise InputError("--method auto chooses while it fits. Give it to calibrate or train instead.")
    if settings.tta == ADAPTIVE and fits:
        raise InputError("--tta adaptive has no record of its own: it uses that of d4. Give --tta d4 here.")
    for flag, value, choices in (
        ("--tta", settings.tta, [mode for mode in VIEWS if not (fits and mode == ADAPTIVE)]),
        ("--method", settings.method, [*SCALERS, *[AUTO] * fits]),
    ):
        if value is not None:
            check_choice(flag, value, choices)
    check_range("--tile-size", settings.tile_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
    return choose_device(settings.device), choose_dtype(settings.precision)


@dataclass(frozen=True)
class Model:
    """Without a ``record``, probabilities are raw. ``cautions`` are for the caller to pass on."""

    sha256: str
    card: ModelCard
    predictor: Predictor
    record: CalibrationRecord | None
    threshold: float
    cautions: list[str]

    @property
    def scaler(self) -> Scaler:
        return self.record.scaler(self.record.method) if self.record else Scaler()

    @property
    def arrays(self) -> ArrayModel:
        record, mode = self.record, _record_mode(self.predictor.tta)
        if record is None:
            return ArrayModel.none("no calibration is in use")
        if record.tta != mode or not record.arrays:
            return ArrayModel.none(
                f"the checkpoint has no fit to arrays for TTA {mode}. "
                f"`pvlight calibrate --tta {mode}` makes one"
            )
        if fit := record.array_fit(self.threshold):
            return fit.model()
        return ArrayModel.none(
            f"the checkpoint has no fit to the arrays that the threshold {self.threshold:g} gives. Use an "
            f"operating point, or calibrate with --method {record.method} --threshold {self.threshold:g}"
        )


def load_model(settings: PredictionSettings, calibrate: bool | None, fastest: bool = False) -> Model:
    """``calibrate`` insists on a record (True), goes without (False), or takes one if there is one (None).

    ``fastest`` lets ``--precision auto`` be half precision.
    """
    device, _ = check_network_settings(settings, fits=False)
    dtype = choose_dtype(settings.precision, device if fastest else None)
    path = Path(settings.checkpoint or "")
    checkpoint = read_checkpoint(path, settings.trust_checkpoint)
    card = ModelCard.of(checkpoint)
    tta = settings.tta or stored_tta(checkpoint) or "d4"
    records = {} if calibrate is False else _records(checkpoint, insist=bool(calibrate))
    record = records.get(_record_mode(tta)) or records.get("none")
    if settings.method:
        if record is None:
            raise InputError(
                "--method needs a calibration record. Calibrate the checkpoint, or leave it out."
            )
        record = replace(record, method=settings.method)
    tile_size = settings.tile_size or (record and record.tile_size) or card.tile_size
    threshold = threshold_for(settings.threshold, record)
    refine_above = _least_chance(records.get("none"), record, threshold) if tta == ADAPTIVE else -math.inf
    predictor = Predictor(segmenter_of(checkpoint), tile_size, tta, device, dtype, refine_above)
    cautions = list(_misfits(record, predictor)) if record else []
    return Model(file_sha256(path), card, predictor, record, threshold, cautions)


def _records(checkpoint: Checkpoint, insist: bool) -> dict[str, CalibrationRecord]:
    try:
        return stored_records(checkpoint)
    except NotCalibratedError as error:
        if insist:
            raise
        warn(f"Using raw probabilities, which are not true ones. {error}")
        return {}


def _record_mode(tta: str) -> str:
    return "d4" if tta == ADAPTIVE else tta


def _least_chance(
    one_view: CalibrationRecord | None, used: CalibrationRecord | None, threshold: float
) -> float:
    """The highest logit that has no real chance of PV, and is well below the threshold too."""
    logits = torch.linspace(-64, 64, 2**16)
    chance, final = (one.probabilities(logits) if one else logits.sigmoid() for one in (one_view, used))
    harmless = logits[(chance <= _REAL_CHANCE) & (final <= threshold / 2)]
    return harmless.max().item() if len(harmless) else -math.inf


def _misfits(record: CalibrationRecord, predictor: Predictor) -> Iterator[str]:
    if record.tta != (mode := _record_mode(predictor.tta)):
        yield (
            f"The checkpoint has no record for TTA {mode}, so that for none is used. "
            f"`pvlight calibrate --tta {mode}` fits one."
        )
    if record.tile_size not in (None, predictor.tile_size):
        yield (
            f"The calibration was fitted in tiles of {record.tile_size} px and does not hold for others. "
            f"Leave out --tile-size, or calibrate with --tile-size {predictor.tile_size}."
        )
    if record.unreliable:
        yield f"The calibration is unreliable: {record.unreliable}."


def threshold_for(setting: str | None, record: CalibrationRecord | None) -> float:
    wanted = parse_threshold(setting, OPERATING_POINTS)
    if isinstance(wanted, float):
        return wanted
    if record:
        return record.methods[record.method].thresholds[wanted or BEST]
    if wanted:
        raise InputError(
            f"--threshold {wanted} needs a calibration record. Calibrate the checkpoint, or give a number."
        )
    return 0.5


def synthetic_on_real(card: ModelCard, imagery_is_synthetic: bool) -> Iterator[str]:
    if card.synthetic and not imagery_is_synthetic:
        yield (
            "This checkpoint was trained on synthetic roofs, and its results on other imagery mean nothing. "
            "Train on labelled tiles of real imagery with `pvlight train`."
        )
