"""What jobs print when they end."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

Audit = Mapping[str, Any]
"""The content of calibration.json or evaluation.json."""

OUTSIDE_THE_INTERVAL = "Tilt and module power are assumptions: an error in them lies outside the interval."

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
    """The columns after the first ``text_columns`` hold numbers."""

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


def totals_table(summary: Mapping[str, Any]) -> str:
    totals = "{arrays:,} {area_m2:,.1f} {modules:,} {kwp:,.1f}".format(**summary).split()
    assumed = (
        "Assuming modules of {module_length_m:g} × {module_width_m:g} m and {module_wp:g} Wp at a "
        "tilt of {tilt_deg:g}°, in arrays of at least {min_area_m2:g} m².".format(**summary["assumptions"])
    )
    if summary["min_existence"]:
        assumed += f" Arrays whose chance of being real is under {summary['min_existence']:g} are left out."
    if not summary["assumptions"]["tilt_deg"]:
        assumed += " On 35° roofs that tilt reads 18% low: see --tilt."
    table = Table(["arrays", "area (m²)", "modules", "kWp"], [totals], text_columns=0)
    return "\n".join([str(table), "", *_expected_lines(summary), assumed])


def _expected_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    if summary["kwp_expected"] is not None:
        expected = f"Allowing for false and missed arrays, expect {summary['kwp_expected']:,.1f} kWp"
        if interval := summary["kwp_interval"]:
            yield "{}, with a 90% interval of {:,.1f} to {:,.1f} kWp.".format(expected, *interval)
            yield OUTSIDE_THE_INTERVAL
        else:
            yield f"{expected}. There is no interval, because {summary['no_interval_because']}."
    elif summary["checkpoint_sha256"] and (because := summary["no_existence_because"]):
        yield f"There is no chance of being real and no expected capacity, because {because}."


def closing_lines(written: Iterable[Path], following: Iterable[object]) -> str:
    """The paths that a job wrote, and the command that usually comes next."""
    command = shlex.join(map(str, following))
    return "\n".join(["", "Wrote", *(f"  {path}" for path in written), "Next", f"  {command}"])
