"""The files that a map is written as."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pvlight.errors import warn
from pvlight.files import atomic_outputs, write_csv, write_json
from pvlight.geo.cog import write_cog
from pvlight.geo.exports import WRITERS
from pvlight.geo.georeference import CRS, metric_crs
from pvlight.geo.windows import within
from pvlight.mapping.collecting import EXISTENCE, Arrays
from pvlight.mapping.extent import Extent
from pvlight.mapping.picture import assembled
from pvlight.mapping.store import Store
from pvlight.inventory.zones import HEADER
from pvlight.reports.overlay import overlay

_PROBABILITIES, _ZONES = "probabilities.tif", "zones.csv"


@dataclass(frozen=True)
class Outputs:
    folder: Path
    formats: list[str]
    probabilities: bool
    zones: bool

    @property
    def paths(self) -> list[Path]:
        names = [*(f"arrays.{name}" for name in self.formats), "summary.json", "overlay.png"]
        return [
            self.folder / name
            for name in names + [_ZONES] * self.zones + [_PROBABILITIES] * self.probabilities
        ]

    @property
    def possible_paths(self) -> list[Path]:
        return replace(self, formats=list(WRITERS), probabilities=True, zones=True).paths

    def write(
        self,
        arrays: Arrays,
        summary: dict[str, Any],
        zones: list[list[object]],
        extent: Extent,
        crs: CRS,
        store: Store,
    ) -> None:
        grid, window = extent.grid, extent.window
        caption = "{arrays:,} arrays, {area_m2:,.0f} m², {modules:,} modules, {kwp:,.1f} kWp".format(
            **summary
        )
        with atomic_outputs(self.folder, store.folder) as stage:
            for name in self.formats:
                own_crs = crs
                if name == "dxf":  # A drawing is measured as it stands, so its units must be true metres.
                    own_crs = metric_crs(grid, crs, true_lengths=True)
                    summary = summary | {"dxf_crs": own_crs.to_string()}
                WRITERS[name](
                    stage / f"arrays.{name}", grid.project(arrays.outlines, own_crs), arrays.columns, own_crs
                )
            if self.zones:
                write_csv(stage / _ZONES, HEADER, zones, has_names=True)
            if self.probabilities:
                parts = ((store.probabilities(block), within(block.core, window)) for block in store.blocks)
                write_cog(stage / _PROBABILITIES, parts, grid.cropped(window), summary["threshold"])
            write_json(stage / "summary.json", summary | {"files": [path.name for path in self.paths]})
            picture = assembled(((block.core, store.picture(block)) for block in store.blocks), window)
            bounds = window[1].start, window[0].start, window[1].stop, window[0].stop
            if summary["kwp_expected"] is not None:
                caption += "; expected {kwp_expected:,.1f}".format(**summary)
                caption += (
                    " (90%: {:,.1f} to {:,.1f})".format(*summary["kwp_interval"])
                    if summary["kwp_interval"]
                    else ""
                )
            chances = None if summary["no_existence_because"] else arrays.columns[EXISTENCE]
            caption += "" if summary["complete"] else " (incomplete)"
            overlay(picture, bounds, arrays.outlines, chances, grid.upright_step(), caption).save(
                stage / "overlay.png", compress_level=3
            )
        if left := [path.name for path in self.possible_paths if path.exists() and path not in self.paths]:
            warn(f"{self.folder} also holds {', '.join(left)}, which this run did not write or update.")
