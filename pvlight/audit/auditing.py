"""Calibrating and evaluating a model on labelled tiles."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pvlight.audit.cautions import shared_groups, unlike_the_record
from pvlight.audit.fitting_records import fit_records
from pvlight.audit.matching import Outlining, match_arrays
from pvlight.audit.predicting import predict_tiles
from pvlight.audit.result import Audit
from pvlight.calibration.scaling import METHODS
from pvlight.data.loading import DataSet, load_splits
from pvlight.data.tiles import Tile, check_both_classes, log_resolution, typical_gsd, typical_tile_size
from pvlight.errors import InputError, NotCalibratedError, check_choice, own_warning_filters, warn, warn_each
from pvlight.files import PathLike
from pvlight.inference.model import Model, as_model
from pvlight.inference.options import AUTO, ModelOptions
from pvlight.inference.tta import ADAPTIVE
from pvlight.models.adopting import ModelSettings

log = logging.getLogger(__name__)


@own_warning_filters()
def calibrate(
    data: PathLike,
    model: Model | PathLike,
    *,
    split: str = "val",
    method: str = "temperature",
    architecture: Mapping[str, Any] | None = None,
    gsd: float | None = None,
    group_pattern: str | None = None,
    mask_suffix: str | None = None,
    positive_values: Sequence[float] | None = None,
    mask_threshold: float | None = None,
    **model_options: Any,
) -> Audit:
    """Fit a model's calibration to labelled tiles, and audit it. The model that is given stays as it is.

    Args:
        data: A folder of labelled tiles, or a `manifest.jsonl`.
        model: A `Model`, or the path of a checkpoint or of an ONNX model.
        split: The split to fit to: `train`, `val` or `test`.
        method: `temperature`, `platt`, `isotonic` or `auto`. All are fitted, and this one is put to use.
        architecture: The `model.*` settings of weights that were trained elsewhere, such as
            `{"name": "unet", "encoder": "resnet34"}`.
        gsd: The metres per pixel of tiles that do not state them.
        group_pattern: A regular expression that finds a tile's scene in its file name. By default it is the
            one that the model was trained with.
        mask_suffix: What a mask's name has after its image's name, such as `_label`.
        positive_values: The class codes that mean PV in the masks.
        mask_threshold: For JPEG or anti-aliased masks, the value above which a pixel is PV.
        **model_options: Any keyword arguments of `load_model`. For a path, `tta` is `d4` by default.

    Returns:
        The audit. Its `model` has the new calibration, and its `write` saves that model.

    Examples:
        >>> import pvlight
        >>> audit = pvlight.calibrate("data", "best.ckpt", method="platt", tta="none")
        >>> audit.model.record.method, audit.summary["split"]
        ('platt', 'val')
    """
    given = model.options if isinstance(model, Model) else ModelOptions(tta="d4")
    options = replace(given.updated(**model_options), method=None, calibrate=None)
    check_fitting_options(options.tta, method)
    for key in architecture or ():
        check_choice("A key of architecture", key, vars(ModelSettings()))
    settings = None if architecture is None else ModelSettings(**architecture)
    source = as_model(model, settings, **vars(options) | {"calibrate": False, "threshold": 0.5})
    if not isinstance(source.no_records_because, NotCalibratedError | None):
        warn("The checkpoint's earlier calibration cannot be read, so none of its records are kept.")
    card = source.card
    labelled = DataSet(
        Path(data), gsd, group_pattern or card.group_pattern, mask_suffix, positive_values, mask_threshold
    )
    tiles = load_splits(labelled, [split])[split]
    check_both_classes(split, tiles)
    if not (model_gsd := (settings and settings.gsd) or card.gsd) and (model_gsd := typical_gsd(tiles)):
        log.info(
            "Assuming that the weights suit the tiles' %g m per pixel; model.gsd sets another.", model_gsd
        )
    if not (tile_size := options.tile_size or card.tile_size):
        tile_size = typical_tile_size(tiles, model_gsd)
        log.info("Assuming that it was trained on tiles of %d px; --tile-size sets another size.", tile_size)
    card = replace(card, tile_size=tile_size, gsd=model_gsd, group_pattern=labelled.group_pattern)
    source = replace(
        source, card=card, options=replace(options, tile_size=tile_size), no_records_because=None
    )
    log_resolution(tiles, card.gsd)
    return calibrate_on(source, tiles, split, method, warn_each(data_cautions(source, tiles, labelled)))


def check_fitting_options(tta: str | None, method: str) -> None:
    if tta == ADAPTIVE:
        raise InputError("--tta adaptive has no record of its own: it uses that of d4. Give --tta d4 here.")
    check_choice("--method", method, [*METHODS, AUTO])


def calibrate_on(model: Model, tiles: Sequence[Tile], split: str, method: str, cautions: list[str]) -> Audit:
    source = _in_float32(model)
    predictions = predict_tiles(source, tiles, ["none", model.tta])
    calibrated, matched = fit_records(model, predictions, [tile.group for tile in tiles], method)
    calibrated = replace(calibrated, file=None, no_records_because=None)
    about = {"split": split, "tiles": len(tiles), "fitted_here": True}
    return Audit(
        calibrated, source, predictions, matched, about | {"warnings": [*cautions, *calibrated.cautions()]}
    )


@own_warning_filters()
def evaluate(
    data: PathLike,
    model: Model | PathLike,
    *,
    split: str = "test",
    gsd: float | None = None,
    group_pattern: str | None = None,
    mask_suffix: str | None = None,
    positive_values: Sequence[float] | None = None,
    mask_threshold: float | None = None,
    **model_options: Any,
) -> Audit:
    """Score a model and its calibration on labelled tiles. Nothing is fitted.

    The network runs on the device and in the precision that `vectorize` would use.

    Args:
        data: A folder of labelled tiles, or a `manifest.jsonl`.
        model: A `Model`, or the path of a checkpoint or of an ONNX model.
        split: The split to score: `train`, `val` or `test`.
        gsd: The metres per pixel of tiles that do not state them.
        group_pattern: As for `calibrate`.
        mask_suffix: As for `calibrate`.
        positive_values: As for `calibrate`.
        mask_threshold: As for `calibrate`.
        **model_options: Any keyword arguments of `load_model`, such as `tta` or `threshold`.

    Returns:
        The audit of the model as it was given.

    Examples:
        >>> import pvlight
        >>> audit = pvlight.evaluate("data", "best.ckpt", tta="none")
        >>> audit.summary["split"], audit.summary["threshold"]["iou"] > 0.8
        ('test', True)
    """
    model = as_model(model, **model_options)
    pattern = group_pattern or model.card.group_pattern
    labelled = DataSet(Path(data), gsd, pattern, mask_suffix, positive_values, mask_threshold)
    tiles = load_splits(labelled, [split])[split]
    log_resolution(tiles, model.gsd)
    cautions = [*model.cautions(), *data_cautions(model, tiles, labelled)]
    if record := model.record:
        cautions += [
            *shared_groups(tiles, record.groups, "the calibration"),
            *unlike_the_record(tiles, record),
        ]
    if drift := model.predictor.backend.drift:
        cautions.append(drift)
    about = {"split": split, "tiles": len(tiles), "fitted_here": False, "warnings": warn_each(cautions)}
    predictions = predict_tiles(model, tiles, [model.tta])
    way = Outlining(model.scaling, model.threshold)
    (matched,) = match_arrays(predictions.logits[model.tta], model.gsd, [way])
    return Audit(model, model, predictions, matched, about)


def _in_float32(model: Model) -> Model:
    """A fit takes the precision `auto` as float32, so that its record is the same on every machine."""
    if model.options.precision != AUTO or model.is_onnx:
        return model
    return replace(model, options=replace(model.options, precision="32"))


def data_cautions(model: Model, tiles: Sequence[Tile], data: DataSet) -> Iterator[str]:
    yield from model.synthetic_caution(all(tile.synthetic for tile in tiles))
    trained_on = {*model.card.train_groups, *map(data.group, data.entries_if_any("train"))}
    yield from shared_groups(tiles, trained_on, "training")
