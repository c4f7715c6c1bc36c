"""What jobs print when they end."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

if TYPE_CHECKING:  # They load torch, which `vectorize --mask` does without.
    from pvlight.calibration.scores import Scores
    from pvlight.calibration.thresholds import Point


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    alignment = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    return "\n" + tabulate(rows, headers, disable_numparse=True, colalign=alignment)


def methods_table(scores: Mapping[str, "Scores"], parameters: Mapping[str, Mapping[str, float]]) -> str:
    raw = scores["raw"]
    rows = [
        [
            name,
            ", ".join(
                f"{key.replace('temperature', 'T')} = {value:.4g}" for key, value in parameters[name].items()
            ),
            f"{one.ece:.3%}",
            f"{one.mce:.2%}",
            f"{one.nll:.5f}",
            f"{one.brier:.5f}",
            f"{1 - one.ece / raw.ece:.1%}" if one is not raw and raw.ece else "",
        ]
        for name, one in scores.items()
    ]
    return table(
        ["method", "parameters", "ECE", "MCE", "NLL", "Brier", "ECE reduction"], rows, text_columns=2
    )


def points_table(points: Mapping[str, "Point"]) -> str:
    rows = [
        [name, *(f"{figure:.3f}" for figure in (one.value, one.iou, one.dice, one.precision, one.recall))]
        for name, one in points.items()
    ]
    return table(["operating point", "threshold", "IoU", "Dice", "precision", "recall"], rows)


def totals_table(summary: Mapping[str, Any]) -> str:
    totals = "{arrays:,} {area_m2:,.1f} {modules:,} {kwp:,.1f}".format(**summary).split()
    assumed = (
        "\n\nAssuming modules of {module_length_m:g} × {module_width_m:g} m and {module_wp:g} Wp at a "
        "tilt of {tilt_deg:g}°, in arrays of at least {min_area_m2:g} m².".format(**summary["assumptions"])
    )
    if not summary["assumptions"]["tilt_deg"]:
        assumed += " On 35° roofs that reads 18% low: see --tilt."
    return table(["arrays", "area (m²)", "modules", "kWp"], [totals], text_columns=0) + assumed


def closing_lines(written: Iterable[Path], following: Iterable[str | Path]) -> str:
    """The paths that a job wrote, and the command that usually comes next."""
    command = shlex.join(map(str, following))
    return "\n".join(["", "Wrote", *(f"  {path}" for path in written), "Next", f"  {command}"])
