"""The result of `calibrate` and `evaluate`, and its files."""

import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pvlight import formats
from pvlight.audit.array_figures import array_figures
from pvlight.audit.cautions import narrow_interval, poor_existence, thin_evidence
from pvlight.audit.figures import audit_figures
from pvlight.audit.matching import Matched
from pvlight.audit.predicting import Predictions
from pvlight.audit.worst_groups import worst_groups
from pvlight.errors import warn_each
from pvlight.files import PathLike, atomic_outputs, check_not_overwritten, write_json
from pvlight.inference.model import Model
from pvlight.reports.audit_page import report_page, report_text
from pvlight.reports.html import framed
from pvlight.reports.reliability import existence_diagram, reliability_diagram
from pvlight.reports.threshold_curves import threshold_curves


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
