"""What ``calibrate`` and ``evaluate`` write and print."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from pvlight.audit.array_figures import array_figures
from pvlight.audit.cautions import narrow_interval, shared_groups, thin_evidence
from pvlight.audit.predicting import Counted
from pvlight.audit.figures import audit_figures
from pvlight.audit.matching import Matched
from pvlight.audit.suspects import worst_groups
from pvlight.checkpoints.card import ModelCard
from pvlight.data.loading import DataSet
from pvlight.data.tiles import Tile
from pvlight.errors import warn_each
from pvlight.files import write_json
from pvlight.jobs.prediction import Model, synthetic_on_real
from pvlight.reports.array_findings import array_verdict, arrays_table
from pvlight.reports.page import report_page
from pvlight.reports.reliability import existence_diagram, reliability_diagram
from pvlight.reports.tables import Audit, methods_table, out_of_fold_table, points_table
from pvlight.reports.threshold_curves import threshold_curves
from pvlight.reports.verdict import verdict

DIAGRAM, PAGE = "reliability.png", "report.html"


def data_cautions(card: ModelCard, tiles: Sequence[Tile], data: DataSet) -> Iterator[str]:
    yield from synthetic_on_real(card, all(tile.synthetic for tile in tiles))
    yield from shared_groups(
        tiles, {*card.train_groups, *map(data.group, data.entries_if_any("train"))}, "training"
    )


def write_audit(
    path: Path, model: Model, counted: Counted, matched: Matched, split: str, tiles: int, fitted_here: bool
) -> Audit:
    """Write the JSON to ``path``, and the diagram and the report beside it."""
    record, predictor = model.record, model.predictor
    figures = audit_figures(counted, record, model.threshold, fitted_here=fitted_here)
    worst = worst_groups(counted.suspects, model.scaler, model.threshold)
    arrays = array_figures(matched, model.arrays, fitted_here)
    cautions = *thin_evidence(figures), *narrow_interval(arrays["interval_coverage"], len(matched.pv))
    audit = {
        "pvlight": version("pvlight"),
        "checkpoint_sha256": model.sha256,
        "architecture": asdict(model.card.architecture),
        "split": split,
        "tiles": tiles,
        "fitted_here": fitted_here,
        "device": predictor.device.type,
        "precision": str(predictor.dtype).removeprefix("torch."),
        "tta": predictor.tta,
        "record_tta": record and record.tta,
        "tile_size": predictor.tile_size,
        "gsd": model.card.gsd,
        "unreliable": record and record.unreliable,
        "warnings": model.cautions + warn_each(*cautions),
        "worst_groups": [asdict(group) for group, _ in worst],
        **figures.to_dict(),
        "arrays": arrays,
    }
    write_json(path, audit)

    title = f"{split} split, {tiles:,} tiles, TTA {predictor.tta}"
    band = (figures.method, figures.intervals.pv_share) if figures.intervals else None
    charts = {
        "reliability": reliability_diagram(figures.scores, title, band),
        "thresholds": threshold_curves(
            figures.threshold_grid, figures.threshold, title, figures.threshold_range
        ),
    }
    if held := {name: one.scores for name, one in figures.out_of_fold.items()}:
        charts["out_of_fold"] = reliability_diagram(held, "Out of fold")
    if arrays["found"]:
        charts["arrays"] = existence_diagram(arrays, title)
    charts["reliability"].savefig(path.with_name(DIAGRAM))
    page = report_page(audit, charts, [pictures for _, pictures in worst])
    path.with_name(PAGE).write_text(page, encoding="utf-8", errors="replace")
    return audit


def print_audit(audit: Audit) -> None:
    tables = [
        methods_table(audit),
        out_of_fold_table(audit),
        points_table(audit),
        arrays_table(audit["arrays"]),
    ]
    print(*filter(None, tables), "", sep="\n")
    for sentence in [*verdict(audit), *array_verdict(audit)]:
        print(textwrap.fill(sentence, 110, initial_indent="- ", subsequent_indent="  "))
