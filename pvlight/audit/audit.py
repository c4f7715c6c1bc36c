"""Calibrating and evaluating a model on labelled tiles, and the Audit that results."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pvlight import formats
from pvlight.audit.arrays import ArrayMatcher, Matched, array_figures, fit_existence
from pvlight.audit.predictions import LogitFile, Predictions, TileErrors, predict_tiles, worst_groups
from pvlight.audit.report import (
    poor_existence,
    report_charts,
    report_page,
    report_text,
    shared_groups,
    thin_evidence,
    unlike_the_record,
)
from pvlight.audit.statistics import AuditFigures, audit_figures
from pvlight.calibration.choice import Choice, choose_for_sigmoid
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scaling import METHODS
from pvlight.calibration.tallies import fit_record
from pvlight.checkpoints.groups import hashed_groups
from pvlight.data.dataset import (
    DataSet,
    Tile,
    check_both_classes,
    load_splits,
    log_resolution,
    typical_gsd,
    typical_tile_size,
)
from pvlight.errors import (
    InputError,
    NotCalibratedError,
    check_choice,
    issued_warnings,
    library_call,
    listed,
    warn,
    warn_each,
)
from pvlight.files import PathLike, write_json
from pvlight.folders import result_folder
from pvlight.inference.existence import ArrayFit, raw_cut
from pvlight.inference.model import Model, ModelOptions, as_model, open_model
from pvlight.inference.network import AUTO
from pvlight.inference.predictor import ADAPTIVE
from pvlight.models.settings import ModelSettings
from pvlight.pages import framed

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """How true a model's probabilities are on labelled tiles, and how well it finds their arrays.

    `calibrate` and `evaluate` return one. Printing it gives the tables and the verdict, and a notebook shows
    the whole report.

    Attributes:
        summary: All figures, as `calibration.json` or `evaluation.json` holds them.
        model: The model that was audited. After `calibrate`, it has the new calibration.

    Examples:
        >>> import pvlight
        >>> audit = pvlight.evaluate("data", "best.ckpt", tta="none")
        >>> methods = audit.summary["methods"]
        >>> methods["temperature"]["ece"] < methods["raw"]["ece"]
        True
    """

    model: Model
    summary: dict[str, Any]
    _figures: AuditFigures
    _worst_tiles: list[list[TileErrors]]
    _input: Path | None  # The file that the model was read from, which must not be replaced.

    def write(self, out: PathLike) -> list[Path]:
        """Write the audit's files, all of them or none, and return their paths.

        They are `calibration.json` or `evaluation.json`, `reliability.png` and `report.html`. After
        `calibrate`, the calibrated model is written too, as `calibrated.ckpt` or `calibrated.onnx`, and the
        files of an earlier calibration are kept under numbered names.

        Args:
            out: The folder, which is made if needed.

        Examples:
            >>> import pvlight
            >>> [path.name for path in pvlight.evaluate("data", "best.ckpt", tta="none").write("out")]
            ['evaluation.json', 'reliability.png', 'report.html']
        """
        fitted_here = self.summary["fitted_here"]
        kind = "calibration" if fitted_here else "evaluation"
        charts = report_charts(self.summary, self._figures)
        with result_folder(out, kind, keep=fitted_here, inputs=[self._input]) as stage:
            if fitted_here:
                self.model.save(stage / calibrated_name(self.model.is_onnx))
            write_json(stage / f"{kind}.json", self.summary)
            charts["reliability"].savefig(stage / "reliability.png")
            page = report_page(self.summary, charts, self._worst_tiles)
            (stage / "report.html").write_text(page, encoding="utf-8", errors="replace")
            return sorted(Path(out, path.name) for path in stage.iterdir())

    def __str__(self) -> str:
        return report_text(self.summary)

    def __repr__(self) -> str:
        method = self.summary["method"]
        iou = self.summary["threshold"]["iou"]
        ece = self.summary["methods"][method]["ece"]
        return f"Audit({self.summary['split']} split, {method}, ECE {ece:.2%}, IoU {iou:.3f})"

    def _repr_html_(self) -> str:
        charts = report_charts(self.summary, self._figures)
        return framed(report_page(self.summary, charts, self._worst_tiles))


@library_call()
def calibrate(
    data: PathLike,
    model: Model | PathLike,
    *,
    split: str = "val",
    method: str = AUTO,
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
        model: A `Model`, the path of a checkpoint or of an ONNX model, or `builtin`.
        split: The split to fit to: `train`, `val` or `test`.
        method: `temperature`, `platt` or `isotonic`. All are fitted, and this one is put to use. `auto` keeps
            the temperature, unless Platt's fit is clearly better on held-out groups.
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
    given = (
        replace(model.options, tta=model.record_tta) if isinstance(model, Model) else ModelOptions(tta="d4")
    )
    options = replace(given.updated(**model_options), method=None, calibrate=None)
    check_fitting_options(options.tta, method)
    settings = _model_settings(architecture)
    source = replace(open_model(model, settings, **vars(options)), options=options)
    if not isinstance(source.no_records_because, NotCalibratedError | None):
        warn("The checkpoint's earlier calibration cannot be read, so none of its records are kept.")

    pattern = group_pattern or source.card.group_pattern
    labelled = DataSet(Path(data), gsd, pattern, mask_suffix, positive_values, mask_threshold)
    tiles = load_splits(labelled, [split])[split]
    check_both_classes(split, tiles)
    source = _described_by(source, tiles, labelled, settings.gsd if settings else None)
    log_resolution(tiles, source.gsd)
    warn_each(data_cautions(source, tiles, labelled))
    return calibrate_on(source, tiles, split, method)


@library_call()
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
        model: A `Model`, the path of a checkpoint or of an ONNX model, or `builtin`.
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
    warn_each(model.cautions())
    warn_each(data_cautions(model, tiles, labelled))
    if model.record:
        warn_each(shared_groups(tiles, model.record.groups, "the calibration"))
        warn_each(unlike_the_record(tiles, model, model.record))
    if drift := model.predictor.backend.drift:
        warn(drift)

    matcher = ArrayMatcher(model)
    predictions = predict_tiles(model, tiles, [model.tta], {model.tta: matcher})
    return _audit(model, model, predictions, matcher.matched(), split, len(tiles), fitted_here=False)


def calibrate_on(model: Model, tiles: Sequence[Tile], split: str, method: str) -> Audit:
    """Calibrate a model whose tile size and resolution are settled, on tiles that are loaded."""
    source = model
    if model.options.precision == AUTO and not model.is_onnx:
        # In float32, the record is the same on every machine.
        source = replace(model, options=replace(model.options, precision="32"))
    fitted, predictions, matched = fit_to_tiles(source, tiles, method)
    fitted = replace(fitted, options=model.options)
    warn_each(fitted.cautions())
    return _audit(fitted, source, predictions, matched, split, len(tiles), fitted_here=True)


def fit_to_tiles(model: Model, tiles: Sequence[Tile], method: str) -> tuple[Model, Predictions, Matched]:
    """Fit the records of `none` and of the model's TTA mode, in one pass over the tiles.

    Returns:
        The calibrated model, its predictions, and the arrays that it finds in its own mode.
    """
    logits = {tta: LogitFile() for tta in ("none", model.tta)}
    predictions = predict_tiles(model, tiles, list(logits), logits)
    choice = choose_for_sigmoid(predictions.groups) if method == AUTO else Choice(method)
    if choice.because:
        log.info("%s", choice)
    weights = model.network.fingerprint()
    groups = hashed_groups(tile.group for tile in tiles)
    records = _records_that_still_hold(model)
    matched = {}
    for tta, counts in predictions.totals.items():
        record = fit_record(
            counts,
            fingerprint=weights,
            tta=tta,
            tile_size=model.tile_size,
            gsd=model.gsd,
            method=choice.method,
        )
        fit, matched[tta] = _fit_arrays(model, record, logits[tta])
        records[tta] = replace(record, groups=groups, arrays=[asdict(fit)], chosen_because=choice.because)
    network = model.network.calibrated_on(model.predictor.backend)
    fitted = replace(model, network=network, records=records, file=None, no_records_because=None)
    return fitted, predictions, matched[model.tta]


def check_fitting_options(tta: str | None, method: str) -> None:
    """Refuse a TTA mode or a method that no record can be fitted for."""
    if tta == ADAPTIVE:
        raise InputError("--tta adaptive has no record of its own: it uses that of d4. Give --tta d4 here.")
    check_choice("--method", method, [*METHODS, AUTO])


def data_cautions(model: Model, tiles: Sequence[Tile], data: DataSet) -> Iterator[str]:
    """Yield the reasons why figures from these tiles say little about the model."""
    yield from model.synthetic_caution(all(tile.synthetic for tile in tiles))
    trained_on = {*model.card.train_groups, *map(data.group, data.entries_if_any("train"))}
    yield from shared_groups(tiles, trained_on, "training")


def calibrated_name(is_onnx: bool) -> str:
    """Return the file name of the model that `Audit.write` saves."""
    return "calibrated.onnx" if is_onnx else "calibrated.ckpt"


def _model_settings(architecture: Mapping[str, Any] | None) -> ModelSettings | None:
    if architecture is None:
        return None
    for key in architecture:
        check_choice("A key of architecture", key, vars(ModelSettings()))
    return ModelSettings(**architecture)


def _described_by(model: Model, tiles: Sequence[Tile], data: DataSet, stated_gsd: float | None) -> Model:
    """Settle the model's resolution and tile size. Foreign weights state none, and get those of the tiles."""
    gsd = stated_gsd or model.card.gsd
    if not gsd:
        gsd = typical_gsd(tiles)
        if gsd:
            log.info("Assuming that the weights suit the tiles' %g m per pixel; model.gsd sets another.", gsd)
    tile_size = model.options.tile_size or model.card.tile_size
    if not tile_size:
        tile_size = typical_tile_size(tiles, gsd)
        log.info("Assuming that it was trained on tiles of %d px; --tile-size sets another size.", tile_size)
    card = replace(model.card, tile_size=tile_size, gsd=gsd, group_pattern=data.group_pattern)
    options = replace(model.options, tile_size=tile_size)
    return replace(model, card=card, options=options, no_records_because=None)


def _records_that_still_hold(model: Model) -> dict[str, CalibrationRecord]:
    """Return the model's earlier records, but not those of another resolution or another machine."""
    records = {tta: record for tta, record in model.records.items() if record.gsd in (None, model.gsd)}
    if not model.predictor.backend.drift:
        return records
    if lost := sorted(records.keys() - {"none", model.tta}):
        warn(f"The record for TTA {listed(lost)} is dropped: it is for another machine.")
    return {}


def _fit_arrays(model: Model, record: CalibrationRecord, logits: LogitFile) -> tuple[ArrayFit, Matched]:
    """Outline the logits as the model would with this record, and fit the existence probability to them."""
    model = replace(
        model, records={record.stored_under: record}, options=replace(model.options, tta=record.tta)
    )
    matcher = ArrayMatcher(model)
    logits.replay(matcher)
    matched = matcher.matched()
    is_real = matched.found["is_real"]
    existence = fit_existence(matched.found["features"], is_real)
    cut = raw_cut(record, record.method, model.threshold)
    return ArrayFit(record.method, cut, len(is_real), int(is_real.sum()), existence), matched


def _audit(
    model: Model,
    source: Model,
    predictions: Predictions,
    matched: Matched,
    split: str,
    tiles: int,
    *,
    fitted_here: bool,
) -> Audit:
    """Compute the figures of ``model`` and make the summary. ``source`` is the model as it ran."""
    record = model.record
    backend = source.predictor.backend
    counts = predictions.totals[model.tta]
    figures = audit_figures(counts, predictions.groups, record, model.threshold, fitted_here=fitted_here)
    arrays = array_figures(matched, model.array_calibration, fitted_here)
    worst = worst_groups(predictions.worst, model.scaling, model.threshold)
    warn_each(thin_evidence(figures))
    warn_each(poor_existence(arrays))
    summary = {
        "pvlight": version("pvlight"),
        "checkpoint_sha256": source.sha256,
        "architecture": asdict(model.card.architecture),
        "split": split,
        "tiles": tiles,
        "fitted_here": fitted_here,
        "device": backend.device,
        "precision": backend.precision,
        "tta": model.tta,
        "record_tta": record.tta if record else None,
        "tile_size": model.tile_size,
        "gsd": model.gsd,
        "chosen_because": record.chosen_because if record else None,
        "unreliable": record.unreliable if record else None,
        "warnings": issued_warnings(),
        "worst_groups": [group.figures for group in worst],
        **figures.to_dict(),
        "arrays": arrays,
    }
    as_in_the_file = json.loads(json.dumps(formats.AUDIT.stamp(summary)))
    return Audit(model, as_in_the_file, figures, [group.tiles for group in worst], source.path)
