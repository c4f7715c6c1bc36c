"""An audit's tables, for the terminal and for the report."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

Audit = Mapping[str, Any]
"""The content of calibration.json or evaluation.json."""

_SCORES = {
    "ece": ("ECE", ".3%"),
    "foreground_ece": ("foreground ECE", ".2%"),
    "mce": ("MCE", ".2%"),
    "nll": ("NLL", ".5f"),
    "brier": ("Brier", ".5f"),
    "area_ratio": ("area ratio", ".3f"),
}
_SCORE_HEADERS = [header for header, _ in _SCORES.values()]


class Table(NamedTuple):
    """A table of formatted cells. The columns after the first ``text_columns`` hold numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    def __str__(self) -> str:
        alignment = ["left"] * self.text_columns + ["right"] * (len(self.headers) - self.text_columns)
        return "\n" + tabulate(self.rows, self.headers, disable_numparse=True, colalign=alignment)


def _score_cells(scores: Mapping[str, Any]) -> list[str]:
    return ["–" if scores[key] is None else format(scores[key], spec) for key, (_, spec) in _SCORES.items()]


def methods_table(audit: Audit) -> Table:
    raw, rows = audit["methods"]["raw"], []
    for name, one in audit["methods"].items():
        symbols = {"temperature": "T", "a": "a", "b": "b"}
        parameters = ", ".join(f"{symbol}={one[key]:.4g}" for key, symbol in symbols.items() if key in one)
        reduction = f"{1 - one['ece'] / raw['ece']:.1%}" if one is not raw and raw["ece"] else ""
        knots = f"{len(one['knots'])} knots" if "knots" in one else ""
        rows.append([name, parameters or knots, *_score_cells(one), reduction])
    return Table(["method", "parameters", *_SCORE_HEADERS, "ECE reduction"], rows, text_columns=2)


def out_of_fold_table(audit: Audit) -> Table | None:
    held = {name: one["out_of_fold"] for name, one in audit["methods"].items() if one["out_of_fold"]}
    rows = [[name, *_score_cells(one), f"{one['iou']:.3f}"] for name, one in held.items()]
    return Table(["out of fold", *_SCORE_HEADERS, "IoU"], rows) if rows else None


def points_table(audit: Audit) -> Table:
    points = audit["operating_points"] | {f"in use ({audit['method']})": audit["threshold"]}
    rows = [[name, *(f"{figure:.3f}" for figure in one.values())] for name, one in points.items()]
    return Table(["operating point", "threshold", "IoU", "Dice", "precision", "recall"], rows)
