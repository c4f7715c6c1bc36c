"""The map of PV arrays, and writing it to a folder and reading it back."""

import html
import json
import shutil
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from geopandas import GeoDataFrame
from pandas import DataFrame

from pvlight.errors import InputError, issued_warnings, library_call, warn
from pvlight.files import (
    PathLike,
    atomic_outputs,
    check_not_overwritten,
    check_path,
    read_csv,
    write_csv,
    write_json,
)
from pvlight.geo.georeference import Georeference
from pvlight.inventory.array_files import drawing_crs, read_arrays, write_arrays, write_geojson
from pvlight.inventory.arrays import GONE_FIELDS, layer_fields
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.buildings import BUILDING_TYPES
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.map_files import (
    BACKDROP,
    BUILDINGS,
    FILE_NAMES,
    FORMATS,
    FRAME,
    GONE,
    OPTIONAL_FILES,
    OVERLAY,
    PROBABILITIES,
    REPORT,
    SUMMARY,
    ZONES,
    array_file_names,
    keep_edited,
    mark_unedited,
)
from pvlight.inventory.report import Drawing, draw_map, totals_text
from pvlight.inventory.summary import Summary, read_summary
from pvlight.inventory.zones import ZONE_TYPES
from pvlight.pages import framed


@dataclass(frozen=True, eq=False, repr=False)
class PVMap:
    """A map of PV arrays with their module counts and capacities.

    `vectorize`, `measure`, `estimate` and `read_map` return one. Printing it gives the totals, and a notebook
    shows its report. It is drawn only once it is written or shown.

    Attributes:
        arrays: A GeoDataFrame with one row for each array.
        zones: A DataFrame with the totals of each zone, or None if no zones were given.
        buildings: A DataFrame with the totals of each building that has PV, or None without footprints.
        gone: A GeoDataFrame of the earlier map's arrays that are gone, or None without an earlier map.
        summary: The totals and how they came about, as the dict that `summary.json` holds.
        probabilities: The path of the probability raster, if one was asked for.

    Examples:
        >>> import pvlight
        >>> pv_map = pvlight.vectorize("ortho.tif", "best.ckpt", precision=32)
        >>> pv_map.arrays["modules"].tolist(), pv_map.summary["kwp"]
        ([8, 20, 7, 16, 13], 25.6)
    """

    arrays: GeoDataFrame
    zones: DataFrame | None
    summary: Summary
    _: KW_ONLY
    buildings: DataFrame | None = None
    gone: GeoDataFrame | None = None
    probabilities: Path | None = None
    # What `draw_sample` and `estimate` need.
    frame: SamplingFrame | None = None
    layers_in_memory: dict[str, Any] = field(default_factory=dict)
    # A new map is drawn over its backdrop, which lies on its grid. A stored one has its drawing.
    backdrop: Backdrop | None = None
    grid: Georeference | None = None
    stored_drawing: Drawing | None = None

    @property
    def overlay(self) -> bytes | None:
        """The outlines drawn over the imagery, as the bytes of a PNG file."""
        return self._drawing.overlay

    @property
    def report(self) -> str | None:
        """The page that `report.html` holds."""
        return self._drawing.report

    def write(self, out: PathLike, formats: Sequence[str] | str = FORMATS) -> list[Path]:
        """Write the map's files, all of them or none, and return their paths.

        Args:
            out: The folder, which is made if needed.
            formats: Any of `geojson`, `gpkg`, `csv` and `dxf`, for the file `arrays.*`.

        Examples:
            >>> import pvlight
            >>> [path.name for path in pvlight.read_map("map").write("copy", ["gpkg"])]
            ['arrays.gpkg', 'summary.json', ...]
        """
        return [Path(out, name) for name in write_map(self, Path(out), formats).summary["files"]]

    def __str__(self) -> str:
        return totals_text(self.summary)

    def __repr__(self) -> str:
        return f"PVMap({self.summary['arrays']:,} arrays, {self.summary['kwp']:,.1f} kWp)"

    def _repr_html_(self) -> str:
        return framed(self.report) if self.report else f"<pre>{html.escape(str(self))}</pre>"

    @cached_property
    def _drawing(self) -> Drawing:
        if self.stored_drawing is not None:
            return self.stored_drawing
        if self.grid is None or self.backdrop is None:
            return Drawing(None, None)
        return draw_map(self.arrays, self.zones, self.buildings, self.summary, self.grid, self.backdrop)

    def check_unedited(self) -> None:
        """Refuse arrays that no longer are those that the summary counts."""
        differences = self.arrays[["area_m2", "kwp"]].sum() - [self.summary["area_m2"], self.summary["kwp"]]
        if len(self.arrays) != self.summary["arrays"] or (differences.abs() > 1e-2).any():
            raise InputError(
                "The map's arrays were edited, so its totals are outdated. `pvlight measure` gives the "
                "totals of edited arrays."
            )


@library_call()
def read_map(folder: PathLike) -> PVMap:
    """Open a map that `vectorize` or `PVMap.write` wrote, in this or any earlier release.

    Args:
        folder: The map's folder. It must hold the arrays as GeoPackage, GeoJSON or CSV.

    Examples:
        >>> import pvlight
        >>> pvlight.read_map("map").zones[["zone", "arrays", "kwp"]]
           zone  arrays   kwp
        0   007       3  16.4
        1  =Süd       2   9.2
    """
    check_path("The map", folder)
    folder = Path(folder)
    if not (folder / SUMMARY).is_file():
        raise InputError(f"There is no map in {folder}: it has no {SUMMARY}. Give the folder of a map.")
    try:
        return _read_files(folder)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError, BadZipFile, EOFError) as error:
        raise InputError(f"The map in {folder} cannot be read. {error}") from error


def _read_files(folder: Path) -> PVMap:
    summary = read_summary(json.loads((folder / SUMMARY).read_bytes()))
    present = {name: folder / name for name in summary["files"] if (folder / name).is_file()}
    readable = [present[name] for name in array_file_names(["gpkg", "geojson", "csv"]) if name in present]
    if not readable:
        raise InputError("It has no arrays.gpkg, arrays.geojson or arrays.csv. Map it in such a format.")
    arrays = read_arrays(readable[0], summary["crs"], layer_fields(summary.get("layers", {})))
    zones = gone = None
    if ZONES in present:
        zones = read_csv(present[ZONES], ZONE_TYPES)
        if zones["arrays"].sum() != summary["arrays"]:
            raise InputError(f"Its {ZONES} was edited or cut short, and does not count all arrays.")
        if "zone" not in arrays:  # A GeoJSON file without features has no fields.
            arrays.insert(len(arrays.columns) - 1, "zone", None)
        arrays["zone"] = arrays["zone"].astype("str")
    if GONE in present:
        gone = read_arrays(present[GONE], summary["crs"], {})[[*GONE_FIELDS, "geometry"]]
    if len(arrays) != summary["arrays"]:
        warn(f"{readable[0]} was edited: it has {len(arrays)} arrays, so the map's totals are outdated.")
    return PVMap(
        arrays,
        zones,
        summary,
        buildings=read_csv(present[BUILDINGS], BUILDING_TYPES) if BUILDINGS in present else None,
        gone=gone,
        probabilities=present.get(PROBABILITIES),
        frame=SamplingFrame.load(present[FRAME]) if FRAME in present else None,
        backdrop=Backdrop.load(present[BACKDROP]) if BACKDROP in present else None,
        stored_drawing=Drawing(
            overlay=present[OVERLAY].read_bytes() if OVERLAY in present else None,
            report=present[REPORT].read_text(encoding="utf-8") if REPORT in present else None,
        ),
    )


@library_call()
def write_map(pv_map: PVMap, out: Path, formats: Sequence[str] | str, scratch: Path | None = None) -> PVMap:
    """Write the files, and return the map as it was written. A raster that lies in ``scratch`` is moved."""
    pv_map.check_unedited()
    if earlier := pv_map.summary.get("layers", {}).get("previous"):
        check_not_overwritten(Path(earlier, SUMMARY), [out / SUMMARY])
    names, raster = array_file_names(formats), pv_map.probabilities
    summary = pv_map.summary.copy()
    summary.pop("dxf_crs", None)
    if summary.pop("file_warnings", None):
        pv_map = replace(pv_map, summary=summary)  # Its report is drawn again, without them.
    with atomic_outputs(out, scratch) as stage:
        for name in names:
            write_arrays(stage / name, pv_map.arrays, summary)
        if "arrays.dxf" in names:
            summary["dxf_crs"] = drawing_crs(pv_map.arrays, summary).to_string()
        _write_optional_files(pv_map, stage)
        if raster and raster.parent == scratch:
            shutil.move(raster, stage / PROBABILITIES)
        elif raster:
            shutil.copyfile(raster, stage / PROBABILITIES)
        summary["files"] = [*names, SUMMARY, *(name for name in OPTIONAL_FILES if (stage / name).exists())]
        keep_edited([out / name for name in (*names, ZONES, BUILDINGS, GONE)], out / SUMMARY, stage)
        if stale := [name for name in FILE_NAMES if (out / name).exists() and name not in summary["files"]]:
            warn(f"{out} also holds {', '.join(stale)}, which this run did not write or update.")
        if file_warnings := issued_warnings():  # They hold for this folder alone, and not for the map.
            summary["file_warnings"] = file_warnings
            _write_report(replace(pv_map, summary=summary), stage)
        write_json(stage / SUMMARY, summary)
        mark_unedited(stage / name for name in summary["files"])
    return replace(pv_map, summary=summary, probabilities=out.absolute() / PROBABILITIES if raster else None)


def _write_report(pv_map: PVMap, folder: Path) -> None:
    if pv_map.report:
        (folder / REPORT).write_text(pv_map.report, encoding="utf-8", errors="replace")


def _write_optional_files(pv_map: PVMap, folder: Path) -> None:
    if pv_map.overlay:
        (folder / OVERLAY).write_bytes(pv_map.overlay)
    _write_report(pv_map, folder)
    if pv_map.frame and pv_map.backdrop:
        pv_map.frame.save(folder / FRAME)
        pv_map.backdrop.save(folder / BACKDROP)
    if pv_map.zones is not None:
        write_csv(folder / ZONES, pv_map.zones, byte_order_mark=True)
    if pv_map.buildings is not None:
        write_csv(folder / BUILDINGS, pv_map.buildings, byte_order_mark=True)
    if pv_map.gone is not None:
        write_geojson(folder / GONE, pv_map.gone)
