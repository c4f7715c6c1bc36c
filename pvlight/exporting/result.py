"""The result of `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pvlight.inference.model import Model
from pvlight.reports.tables import Table

_ROWS = {
    "float32": "float32",
    "int8_with_float32_calibration": "int8, with float32's calibration",
    "int8": "int8, calibrated anew (exported)",
}


@dataclass(frozen=True, eq=False, repr=False)
class Export:
    """An ONNX file that `export` wrote. Printing it says what was checked, and what quantizing cost.

    Attributes:
        path: The file, `model.onnx`.
        model: The exported network with its calibration, ready for `vectorize` and `evaluate`.
        summary: Its `precision`, `output`, `tta`, `tile_size`, `threshold` and `warnings`.
            `largest_error` is how far the float32 graph's logits were from torch's. After quantizing,
            `val` holds the temperature, threshold, IoU and ECE of both networks.

    Examples:
        >>> import pvlight
        >>> pvlight.export("model.onnx", "out", method="platt")
        Export(out...model.onnx, float32, logits)
    """

    path: Path
    model: Model
    summary: dict[str, Any]

    def __str__(self) -> str:
        summary = self.summary
        lines = ["The model is exported in {precision}, and gives {output}.".format(**summary)]
        if (error := summary["largest_error"]) is not None:
            lines.append(f"The float32 graph gives torch's logits to within {error:.0e}.")
        if figures := summary["val"]:
            cells = "{temperature:.4g} {threshold:.3f} {iou:.4f} {ece:.3%}"
            rows = [[title, *cells.format(**figures[key]).split()] for key, title in _ROWS.items()]
            lines.append(str(Table([f"val, TTA {summary['tta']}", "T", "threshold", "IoU", "ECE"], rows)))
            lines.append("These are the tiles that were fitted to. `pvlight evaluate` scores the test split.")
        if summary["output"] == "probabilities":
            lines.append(
                "The file maps RGB in 0..1 of shape (N, 3, {tile_size}, {tile_size}) to calibrated "
                "probabilities. PV is above {threshold:g}.".format(**summary)
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Export({self.path}, {self.summary['precision']}, {self.summary['output']})"
