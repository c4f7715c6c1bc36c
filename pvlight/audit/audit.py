"""Calibrating and evaluating a model on labelled tiles, and the Audit that results."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pvlight import formats
from pvlight.audit.arrays import Matched, Outlining, array_figures, match_arrays
from pvlight.audit.predictions import LogitFile, Predictions, predict_tiles, worst_groups
from pvlight.audit.report import (
    narrow_interval,
    poor_existence,
    report_page,
    report_text,
    shared_groups,
    thin_evidence,
    unlike_the_record,
)
from pvlight.audit.statistics import MIN_GROUPS, audit_figures, clearly_better, cross_validate
from pvlight.calibration.charts import existence_diagram, reliability_diagram, threshold_curves
from pvlight.calibration.counts import GroupCounts
from pvlight.calibration.scaling import METHODS
from pvlight.calibration.tallies import fit_record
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
    listed,
    own_warning_filters,
    warn,
    warn_each,
)
from pvlight.files import PathLike, atomic_outputs, check_not_overwritten, write_json
from pvlight.inference.existence import ArrayFit, Capacity, Existence, Likeness, is_same_cut, raw_cut
from pvlight.inference.model import AUTO, Model, ModelOptions, as_model
from pvlight.inference.predictor import ADAPTIVE
from pvlight.models.settings import ModelSettings
from pvlight.pages import framed

log = logging.getLogger(__name__)


def calibrated_name(is_onnx: bool) -> str:
    return "calibrated.onnx" if is_onnx else "calibrated.ckpt"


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

    def __init__(
        self, model: Model, source: Model, predictions: Predictions, matched: Matched, about: dict[str, Any]
    ) -> None:
        # The source is the model as it ran on the tiles, and `about` has the fields that describe the tiles.
        record, backend, fitted_here = model.record, predictions.backend, about["fitted_here"]
        self.model: Model = model
        self._input = source.file and source.file[0]
        self._figures = audit_figures(predictions, record, model.threshold, fitted_here=fitted_here)
        worst = worst_groups(predictions.worst, model.scaling, model.threshold)
        self._pictures = [pictures for _, pictures in worst]
        arrays = array_figures(matched, model.array_calibration, fitted_here)
        cautions = (
            *thin_evidence(self._figures),
            *poor_existence(arrays),
            *narrow_interval(arrays["interval_coverage"], len(matched.pv)),
        )
        summary = {
            "pvlight": version("pvlight"),
            "checkpoint_sha256": source.sha256,
            "architecture": asdict(model.card.architecture),
            **about,
            "device": backend.device,
            "precision": backend.precision,
            "tta": model.tta,
            "record_tta": record and record.tta,
            "tile_size": model.tile_size,
            "gsd": model.gsd,
            "unreliable": record and record.unreliable,
            "warnings": about["warnings"] + warn_each(cautions),
            "worst_groups": [group for group, _ in worst],
            **self._figures.to_dict(),
            "arrays": arrays,
        }
        self.summary: dict[str, Any] = json.loads(json.dumps(formats.AUDIT.stamp(summary)))

    def write(self, out: PathLike) -> list[Path]:
        """Write the audit's files, all of them or none, and return their paths.

        They are `calibration.json` or `evaluation.json`, `reliability.png` and `report.html`. After
        `calibrate`, the calibrated model is written too, as `calibrated.ckpt` or `calibrated.onnx`.

        Args:
            out: The folder, which is made if needed.

        Examples:
            >>> import pvlight
            >>> [path.name for path in pvlight.evaluate("data", "best.ckpt", tta="none").write("out")]
            ['evaluation.json', 'reliability.png', 'report.html']
        """
        charts, fitted_here = self._charts(), self.summary["fitted_here"]
        model_name = calibrated_name(self.model.is_onnx)
        if fitted_here and self._input:
            check_not_overwritten(self._input, [Path(out, model_name)])
        with atomic_outputs(Path(out)) as stage:
            if fitted_here:
                self.model.save(stage / model_name)
            write_json(stage / ("calibration.json" if fitted_here else "evaluation.json"), self.summary)
            charts["reliability"].savefig(stage / "reliability.png")
            page = report_page(self.summary, charts, self._pictures)
            (stage / "report.html").write_text(page, encoding="utf-8", errors="replace")
            return sorted(Path(out, path.name) for path in stage.iterdir())

    def _charts(self) -> dict[str, Figure]:
        figures, title = self._figures, "{split} split, {tiles:,} tiles, TTA {tta}".format(**self.summary)
        band = (figures.method, figures.intervals.pv_share) if figures.intervals else None
        curves = threshold_curves(figures.threshold_grid, figures.threshold, title, figures.threshold_range)
        charts = {"reliability": reliability_diagram(figures.scores, title, band, "PV"), "thresholds": curves}
        if held_out := {name: one.scores for name, one in figures.out_of_fold.items()}:
            charts["out_of_fold"] = reliability_diagram(held_out, "Out of fold", positive="PV")
        if self.summary["arrays"]["found"]:
            charts["arrays"] = existence_diagram(self.summary["arrays"], title)
        return charts

    def __str__(self) -> str:
        return report_text(self.summary)

    def __repr__(self) -> str:
        method, iou = self.summary["method"], self.summary["threshold"]["iou"]
        ece = self.summary["methods"][method]["ece"]
        return f"Audit({self.summary['split']} split, {method}, ECE {ece:.2%}, IoU {iou:.3f})"

    def _repr_html_(self) -> str:
        return framed(report_page(self.summary, self._charts(), self._pictures))


def fit_to_tiles(model: Model, tiles: Sequence[Tile], method: str) -> tuple[Model, Predictions, Matched]:
    """Predict the tiles, and fit the records of ``none`` and of the model's mode to them."""
    predictions = predict_tiles(model, tiles, ["none", model.tta])
    calibrated, matched = fit_records(model, predictions, [tile.group for tile in tiles], method)
    return calibrated, predictions, matched


def fit_records(
    model: Model, predictions: Predictions, groups: Sequence[str], method: str
) -> tuple[Model, Matched]:
    """Fit the records of ``none`` and of the model's mode, and keep its other records of this resolution.

    Returns:
        The calibrated model, and the arrays that it finds in its own mode.
    """
    records = {tta: one for tta, one in model.records.items() if one.gsd in (None, model.gsd)}
    if predictions.backend.drift:
        if others := records.keys() - predictions.totals.keys():
            warn(f"The record for TTA {listed(sorted(others))} is dropped: it is for another machine.")
        records = {}
    method = choose_method(predictions.groups) if method == AUTO else method
    weights = model.network.fingerprint()
    for tta, counts in predictions.totals.items():  # The model's own mode comes last.
        record = fit_record(
            counts, fingerprint=weights, tta=tta, tile_size=model.tile_size, gsd=model.gsd, method=method
        )
        fitted = replace(model, records={tta: record}, options=replace(model.options, tta=tta))
        fits, matched = _fit_arrays(fitted, predictions.logits[tta])
        records[tta] = replace(record, groups=sorted(set(groups)), arrays=[asdict(one) for one in fits])
    return replace(model, network=model.network.calibrated_on(predictions.backend), records=records), matched


def _fit_arrays(model: Model, logits: LogitFile) -> tuple[list[ArrayFit], Matched]:
    """Fit the arrays of the model's threshold, which are returned too, and of every operating point.

    Straightening takes most of the time and moves the total area by under 1%, so the other fits skip it.
    """
    (record,) = model.records.values()
    own_cut = raw_cut(record, record.method, model.threshold)
    ways = {(record.method, own_cut): Outlining(model.scaling, model.threshold)}
    for method, fit in record.methods.items():
        for threshold in fit.thresholds.values():
            cut = raw_cut(record, method, threshold)
            if not any(name == method and is_same_cut(record, cut, other) for name, other in ways):
                ways[method, cut] = Outlining(record.scaling(method), threshold, "traced")
    matched = match_arrays(logits, record.gsd, list(ways.values()))
    return [fit_to_arrays(*way, one) for way, one in zip(ways, matched, strict=True)], matched[0]


def fit_to_arrays(method: str, cut: float, matched: Matched) -> ArrayFit:
    found, pv, searched = matched.found, matched.pv, matched.searched
    counts = len(found), int(found["is_real"].sum()), len(pv), int(np.count_nonzero(pv))
    if not (existence := Existence.fit(found["features"], found["is_real"])):
        return ArrayFit(method, cut, matched.min_area, *counts, None, None)
    probabilities = existence(found["features"])
    capacity = Capacity.fit(found, probabilities, searched, pv, matched.missed)
    likeness, error = (
        Likeness.fit(found["group"], probabilities, searched),
        float(found["area"].sum() / pv.sum() - 1),
    )
    return ArrayFit(method, cut, matched.min_area, *counts, existence, capacity, likeness, error)


def choose_method(groups: GroupCounts) -> str:
    losses = {name: one.losses for name, one in cross_validate(groups).items()}
    if better := clearly_better(losses, than="temperature"):
        log.info("auto takes %s: its out-of-fold NLL is clearly lower than temperature's.", better)
    elif groups.groups < MIN_GROUPS:
        log.info("auto keeps temperature: a choice needs %d groups, not %d.", MIN_GROUPS, groups.groups)
    else:
        log.info("auto keeps temperature: no other method's out-of-fold NLL is clearly lower.")
    return better or "temperature"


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
