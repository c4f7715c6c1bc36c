"""The map of PV arrays, and its files."""

import html
import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from geopandas import GeoDataFrame
from pandas import DataFrame

from pvlight import formats as file_formats
from pvlight.errors import InputError, check_choice, warn
from pvlight.files import (
    PathLike,
    atomic_outputs,
    check_not_overwritten,
    check_path,
    check_writable,
    read_csv,
    write_csv,
    write_json,
)
from pvlight.geo.exports import WRITERS, for_drawing, read_arrays, with_degrees, write_geojson
from pvlight.inventory.arrays import GONE_FIELDS, layer_fields
from pvlight.inventory.buildings import BUILDING_TYPES
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.map_files import keep_edited, mark_unedited
from pvlight.inventory.pictures import Backdrop
from pvlight.inventory.report import totals_text
from pvlight.inventory.zones import ZONE_TYPES
from pvlight.pages import framed

SUMMARY, OVERLAY, ZONES, PROBABILITIES = "summary.json", "overlay.png", "zones.csv", "probabilities.tif"
REPORT, FRAME, BACKDROP = "report.html", "sampling.npz", "backdrop.zip"
BUILDINGS, GONE = "buildings.csv", "gone.geojson"
_OPTIONAL = [REPORT, OVERLAY, ZONES, BUILDINGS, GONE, PROBABILITIES, FRAME, BACKDROP]
FILE_NAMES = [*(f"arrays.{name}" for name in WRITERS), SUMMARY, *_OPTIONAL]


@dataclass(frozen=True, eq=False, repr=False)
class PVMap:
    """A map of PV arrays with their module counts and capacities.

    `vectorize`, `measure`, `estimate` and `read_map` return one. Printing it gives the totals, and a notebook
    shows its report.

    Attributes:
        arrays: A GeoDataFrame with one row for each array.
        zones: A DataFrame with the totals of each zone, or None if no zones were given.
        buildings: A DataFrame with the totals of each building that has PV, or None without footprints.
        gone: A GeoDataFrame of the earlier map's arrays that are gone, or None without an earlier map.
        summary: The totals and how they came about, as `summary.json` holds them.
        overlay: The outlines drawn over the imagery, as the bytes of a PNG file.
        probabilities: The path of the probability raster, if one was asked for.
        report: The page that `report.html` holds.

    Examples:
        >>> import pvlight
        >>> pv_map = pvlight.vectorize("ortho.tif", "best.ckpt", precision=32)
        >>> pv_map.arrays["modules"].tolist(), pv_map.summary["kwp"]
        ([8, 20, 7, 16, 13], 25.6)
    """

    arrays: GeoDataFrame
    zones: DataFrame | None
    summary: dict[str, Any]
    overlay: bytes | None = None
    probabilities: Path | None = None
    report: str | None = None
    frame: SamplingFrame | None = None
    backdrop: Backdrop | None = None
    buildings: DataFrame | None = None
    gone: GeoDataFrame | None = None
    layers: dict[str, Any] | None = None  # The further inputs that were given in memory, for `estimate`.

    def write(self, out: PathLike, formats: Sequence[str] | str = ("geojson",)) -> list[Path]:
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
        return "PVMap({arrays:,} arrays, {kwp:,.1f} kWp)".format(**self.summary)

    def _repr_html_(self) -> str:
        return framed(self.report) if self.report else f"<pre>{html.escape(str(self))}</pre>"

    def check_unedited(self) -> None:
        """Refuse arrays that no longer are those that the summary counts."""
        columns = self.arrays[["area_m2", "kwp"]].sum() - [self.summary["area_m2"], self.summary["kwp"]]
        if len(self.arrays) != self.summary["arrays"] or (columns.abs() > 1e-2).any():
            raise InputError(
                "The map's arrays were edited, so its totals are outdated. `pvlight measure` gives the "
                "totals of edited arrays."
            )


def array_file_names(formats: Sequence[str] | str) -> list[str]:
    names = dict.fromkeys([formats] if isinstance(formats, str) else formats)
    for name in names:
        check_choice("--format", name, WRITERS)
    return [f"arrays.{name}" for name in names]


def check_out(out: PathLike | None, inputs: Iterable[object]) -> None:
    """Refuse a folder that cannot be written, or in which the map would replace one of ``inputs``."""
    if out:
        check_writable(Path(out))
        for path in (Path(one) for one in inputs if isinstance(one, str | Path)):
            check_not_overwritten(path, (Path(out, name) for name in FILE_NAMES))


def write_map(pv_map: PVMap, out: Path, formats: Sequence[str] | str, scratch: Path | None = None) -> PVMap:
    """Write the files, and return the map as it was written. A raster that lies in ``scratch`` is moved."""
    summary = {key: value for key, value in pv_map.summary.items() if key not in ("dxf_crs", "files")}
    pv_map.check_unedited()
    if earlier := summary.get("layers", {}).get("previous"):
        check_not_overwritten(Path(earlier, SUMMARY), [out / SUMMARY])
    names, raster = array_file_names(formats), pv_map.probabilities
    with atomic_outputs(out, scratch) as stage:
        for name in names:
            arrays = pv_map.arrays
            if name.endswith(".dxf"):
                arrays = for_drawing(arrays) if summary["placed"] else arrays
                summary["dxf_crs"] = arrays.crs.to_string()
            elif name.endswith(".csv") and summary["placed"]:
                arrays = with_degrees(arrays)
            WRITERS[name.removeprefix("arrays.")](stage / name, arrays, summary)
        if pv_map.overlay:
            (stage / OVERLAY).write_bytes(pv_map.overlay)
        if pv_map.report:
            (stage / REPORT).write_text(pv_map.report, encoding="utf-8", errors="replace")
        if pv_map.frame and pv_map.backdrop:
            pv_map.frame.save(stage / FRAME)
            pv_map.backdrop.save(stage / BACKDROP)
        if pv_map.zones is not None:
            write_csv(stage / ZONES, pv_map.zones, byte_order_mark=True)
        if pv_map.buildings is not None:
            write_csv(stage / BUILDINGS, pv_map.buildings, byte_order_mark=True)
        if pv_map.gone is not None:
            write_geojson(stage / GONE, pv_map.gone)
        if raster:
            (shutil.move if raster.parent == scratch else shutil.copyfile)(raster, stage / PROBABILITIES)
        others = [name for name in _OPTIONAL if (stage / name).exists()]
        summary["files"] = [*names, SUMMARY, *others]
        write_json(stage / SUMMARY, summary)
        mark_unedited(stage.iterdir())
        kept = keep_edited([out / name for name in (*names, ZONES, BUILDINGS, GONE)], out / SUMMARY, stage)
    for name, copy in kept.items():
        warn(f"{out / name} may have been edited since it was written, so the old file is kept as {copy}.")
    if stale := [name for name in FILE_NAMES if (out / name).exists() and name not in summary["files"]]:
        warn(f"{out} also holds {', '.join(stale)}, which this run did not write or update.")
    return replace(pv_map, summary=summary, probabilities=raster and out.absolute() / PROBABILITIES)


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
        summary = file_formats.MAP_SUMMARY.migrate(json.loads((folder / SUMMARY).read_bytes()))
        present = {name: folder / name for name in summary["files"] if (folder / name).is_file()}
        readable = [present[name] for name in array_file_names(["gpkg", "geojson", "csv"]) if name in present]
        if not readable:
            raise InputError("It has no arrays.gpkg, arrays.geojson or arrays.csv. Map it in such a format.")
        arrays = read_arrays(readable[0], summary["crs"], layer_fields(summary.get("layers", {})))
        buildings = read_csv(present[BUILDINGS], BUILDING_TYPES) if BUILDINGS in present else None
        gone = (
            read_arrays(present[GONE], summary["crs"], {})[[*GONE_FIELDS, "geometry"]]
            if GONE in present
            else None
        )
        zones = read_csv(present[ZONES], ZONE_TYPES) if ZONES in present else None
        if zones is not None:
            if "zone" not in arrays:  # A GeoJSON file without features has no fields.
                arrays.insert(len(arrays.columns) - 1, "zone", None)
            arrays["zone"] = arrays["zone"].astype("str")
            if zones["arrays"].sum() != summary["arrays"]:
                raise InputError(f"Its {ZONES} was edited or cut short, and does not count all arrays.")
        frame = SamplingFrame.load(present[FRAME]) if FRAME in present else None
        backdrop = Backdrop.load(present[BACKDROP]) if BACKDROP in present else None
        if len(arrays) != summary["arrays"]:
            warn(f"{readable[0]} was edited: it has {len(arrays)} arrays, so the map's totals are outdated.")
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError, BadZipFile, EOFError) as error:
        raise InputError(f"The map in {folder} cannot be read. {error}") from error
    overlay = present[OVERLAY].read_bytes() if OVERLAY in present else None
    report = present[REPORT].read_text(encoding="utf-8") if REPORT in present else None
    return PVMap(
        arrays, zones, summary, overlay, present.get(PROBABILITIES), report, frame, backdrop, buildings, gone
    )
