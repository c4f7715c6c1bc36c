"""The files that a map is written as."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pvlight.errors import warn
from pvlight.files import atomic_outputs, write_json
from pvlight.geo.colours import Colours, read_rgb
from pvlight.geo.exports import WRITERS
from pvlight.geo.georeference import CRS, Georeference, metric_crs
from pvlight.geo.raster import write_probabilities
from pvlight.mapping.arrays import Array, columns
from pvlight.mapping.extent import Extent
from pvlight.reports.overlay import MAX_SIDE, overlay

_PROBABILITIES = "probabilities.tif"


@dataclass(frozen=True)
class Outputs:
    folder: Path
    formats: list[str]
    probabilities: bool

    @property
    def paths(self) -> list[Path]:
        names = [*(f"arrays.{name}" for name in self.formats), "summary.json", "overlay.png"]
        return [self.folder / name for name in names + [_PROBABILITIES] * self.probabilities]

    def write(
        self,
        arrays: list[Array],
        summary: dict[str, Any],
        grid: Georeference,
        crs: CRS,
        field: NDArray[np.float32],
        picture: NDArray[np.uint8],
    ) -> None:
        outlines, fields = np.array([array.outline for array in arrays], dtype=object), columns(arrays)
        caption = "{arrays:,} arrays, {area_m2:,.0f} m², {modules:,} modules, {kwp:,.1f} kWp".format(
            **summary
        )
        with atomic_outputs(self.folder) as stage:
            for name in self.formats:
                own_crs = crs
                if name == "dxf":  # A drawing is measured as it stands, so its units must be true metres.
                    own_crs = metric_crs(grid, crs)
                    summary = summary | {"dxf_crs": own_crs.to_string()}
                WRITERS[name](stage / f"arrays.{name}", grid.project(outlines, own_crs), fields, own_crs)
            if self.probabilities:
                write_probabilities(
                    stage / _PROBABILITIES, field, grid.transform, grid.crs.to_wkt(), summary["threshold"]
                )
            write_json(stage / "summary.json", summary | {"files": [path.name for path in self.paths]})
            overlay(picture, grid.shape, outlines, grid.upright_step(), caption).savefig(
                stage / "overlay.png"
            )
        every = Outputs(self.folder, list(WRITERS), probabilities=True).paths
        if left := [path.name for path in every if path.exists() and path not in self.paths]:
            warn(f"{self.folder} also holds {', '.join(left)}, which this run did not write or update.")


def image_picture(image: Path, colours: Colours, extent: Extent) -> NDArray[np.uint8]:
    """The mapped part of the image as RGBA, small enough for the overlay."""
    shrink = min(1, MAX_SIDE / max(extent.grid.shape))
    height, width = (math.ceil(length * shrink) for length in extent.whole)
    rows, cols = (
        slice(int(part.start * new / old), max(round(part.stop * new / old), int(part.start * new / old) + 1))
        for part, new, old in zip(extent.part, (height, width), extent.whole, strict=True)
    )
    rgb, valid = read_rgb(image, (height, width), (rows, cols), colours)
    return np.dstack([*rgb, valid * np.uint8(255)])


def field_picture(field: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Probabilities as RGBA, from dark grey for 0 to blue for 1, small enough for the overlay."""
    stride = math.ceil(max(field.shape) / MAX_SIDE)
    sampled = field[stride // 2 :: stride, stride // 2 :: stride] if min(field.shape) > stride else field
    rgb = np.nan_to_num(sampled)[..., None] * np.array([20, 90, 190], dtype=np.float32) + 50
    return np.dstack([rgb.astype(np.uint8), ~np.isnan(sampled) * np.uint8(255)])
