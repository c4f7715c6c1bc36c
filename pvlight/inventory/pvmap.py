"""The map of PV arrays, and writing it to a folder and reading it back."""

import glob
import html
import json
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame

from pvlight.errors import InputError, issued_warnings, library_call, warn
from pvlight.files import PathLike, check_path, read_csv, write_csv, write_json
from pvlight.folders import check_out, edited_files, reading, result_folder
from pvlight.geo.georeference import Georeference, grid_over
from pvlight.geo.locations import location_of
from pvlight.inventory.array_files import drawing_crs, read_arrays, write_arrays, write_geojson
from pvlight.inventory.arrays import GONE_FIELDS, layer_fields
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.buildings import read_buildings_table
from pvlight.inventory.edits import fit_their_summary, unedited_rows
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.map_files import (
    BACKDROP,
    BUILDINGS,
    DRAWING,
    FILE_NAMES,
    FORMATS,
    FRAME,
    GONE,
    OPTIONAL_FILES,
    OVERLAY,
    PROBABILITIES,
    READABLE,
    REGISTER,
    REPORT,
    SUMMARY,
    SURVEY,
    ZONES,
    array_file_names,
)
from pvlight.inventory.register import read_register_table
from pvlight.inventory.report import Drawing, draw_map
from pvlight.inventory.summary import Summary, layer_paths, read_summary, without_paths
from pvlight.inventory.survey_file import load_values, save_values
from pvlight.inventory.totals import totals_text
from pvlight.inventory.zones import ZONE_TYPES, Zones
from pvlight.pages import framed

_KIND = "map"
_MEASURE = "`pvlight measure MAP OUT` measures edited arrays, with the map's assumptions and layers."
# What the libraries raise for a file that is damaged, or that another program wrote.
_DAMAGE = (AttributeError, KeyError, RuntimeError, TypeError, ValueError, BadZipFile, EOFError, zlib.error)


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
        register: A DataFrame of the register's plants and the unregistered arrays, or None without one.
        summary: The totals and how they came about, as the dict that `summary.json` holds.
        probabilities: The path of the probability raster, if one was asked for.

    Examples:
        >>> import pvlight
        >>> pv_map = pvlight.vectorize("ortho.tif", "best.ckpt", precision=32)
        >>> pv_map.arrays["modules"].tolist(), pv_map.summary["kwp"]
        ([9, 23, 9, 18, 14], 22.63)
    """

    arrays: GeoDataFrame
    zones: DataFrame | None
    summary: Summary
    _: KW_ONLY
    grid: Georeference
    buildings: DataFrame | None = None
    gone: GeoDataFrame | None = None
    register: DataFrame | None = None
    probabilities: Path | None = None
    # What `draw_sample`, `estimate` and `measure` need. A map of an earlier release has no survey.
    frame: SamplingFrame | None = None
    survey: dict[str, Any] | None = None
    # A new map is drawn over its backdrop, which lies on its grid. A stored one has its drawing.
    backdrop: Backdrop | None = None
    stored_drawing: Drawing | None = None
    # The files that the map was made from, and the folders that hold it. Neither is ever written down.
    inputs: tuple[Path, ...] = ()
    folders: list[Path] = field(default_factory=list)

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

        It never replaces an input of the map. A file that was edited is kept under another name.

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
        if self.backdrop is None:
            return Drawing(None, None)
        tables = self.arrays, self.zones, self.buildings, self.summary
        return draw_map(
            *tables, self.grid, self.backdrop, zone_shapes=self.zone_shapes, register=self.register
        )

    @property
    def zone_shapes(self) -> Zones | None:
        if self.survey is None:
            return self.frame.zones if self.frame else None
        return self.survey["layers"]["zones"] and Zones.from_dict(self.survey["layers"]["zones"])

    def unedited_rows(self) -> NDArray[np.intp] | None:
        """Return the rows of `arrays` in the order in which they were measured, or None after an edit."""
        if self.survey is not None:
            return unedited_rows(self.arrays, self.grid, self.survey["marks"], self.survey["fields"])
        return (
            np.arange(len(self.arrays)) if fit_their_summary(self.arrays, self.grid, self.summary) else None
        )

    def check_unedited(self) -> None:
        """Refuse arrays that no longer are those that the summary counts."""
        if self.unedited_rows() is None:
            raise InputError(f"The map's arrays were edited, so its totals are outdated. {_MEASURE}")

    def own_files(self) -> list[Path]:
        """Return the files that a result which is made from this map must not replace."""
        return [folder / SUMMARY for folder in self.folders]

    def find_inputs(self, name: str) -> Iterator[Path]:
        """Yield the files or folders that may be the input of this name. The caller must verify them.

        They are looked for among the inputs of a map that was just made, and then beside the map and in the
        working folder, down to their subfolders.
        """
        yield from filter(Path.exists, self._inputs_by_name.get(name, []))
        if name in ("", "..") or name != Path(name).name:
            return
        places = dict.fromkeys([*(folder.parent for folder in self.folders), Path.cwd()])
        for pattern, place in product([glob.escape(name), f"*/{glob.escape(name)}"], places):
            yield from sorted(place.glob(pattern))

    def find_input(self, name: str) -> Path | None:
        return next(self.find_inputs(name), None)

    @cached_property
    def _inputs_by_name(self) -> dict[str, list[Path]]:
        by_name = defaultdict(list)
        for path in dict.fromkeys(self.inputs):
            by_name[path.name].append(path)
        return by_name


def local_paths(sources: Iterable[object]) -> tuple[Path, ...]:
    """Return the absolute paths of those ``sources`` that are on a disk, without a layer's name."""
    names = [os.fspath(one) for one in sources if isinstance(one, str | os.PathLike)]
    places = [location_of(name if os.path.lexists(name) else name.partition("|")[0]) for name in names]
    return tuple(place.absolute() for place in places if isinstance(place, Path))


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
    return open_map(Path(folder), READABLE)


def open_map(folder: Path, array_files: Sequence[str]) -> PVMap:
    """Open a map with the arrays of one of ``array_files``: the first that was edited, or else the first."""
    with reading(folder):
        if not (folder / SUMMARY).is_file():
            raise InputError(f"There is no map in {folder}: it has no {SUMMARY}. Give the folder of a map.")
        try:
            return _read_files(folder.absolute(), array_files)
        except _DAMAGE as error:
            raise InputError(f"The map in {folder} cannot be read. {error}") from error


def _read_files(folder: Path, array_files: Sequence[str]) -> PVMap:
    summary = read_summary(json.loads((folder / SUMMARY).read_bytes()))
    present = {name: folder / name for name in summary["files"] if (folder / name).is_file()}
    if not (readable := [name for name in array_files if name in present]):
        raise InputError("It has no arrays.gpkg, arrays.geojson or arrays.csv. Map it in such a format.")
    first, *others = readable
    arrays = _read_arrays(present[first], summary)
    survey = load_values(present[SURVEY]) if SURVEY in present else None
    frame = SamplingFrame.load(present[FRAME]) if FRAME in present else None
    pv_map = PVMap(
        arrays,
        _read_zones(present[ZONES], summary) if ZONES in present else None,
        summary,
        grid=Georeference.from_dict(survey["grid"]) if survey else _grid_of(frame, arrays, summary),
        buildings=read_buildings_table(present[BUILDINGS]) if BUILDINGS in present else None,
        gone=_read_gone(present[GONE], summary) if GONE in present else None,
        register=read_register_table(present[REGISTER]) if REGISTER in present else None,
        probabilities=present.get(PROBABILITIES),
        frame=frame,
        survey=survey,
        backdrop=Backdrop.load(present[BACKDROP]) if BACKDROP in present and (survey or frame) else None,
        stored_drawing=Drawing(
            overlay=present[OVERLAY].read_bytes() if OVERLAY in present else None,
            report=present[REPORT].read_text("utf-8", errors="replace") if REPORT in present else None,
        ),
        inputs=local_paths(
            path for path in chain(*layer_paths(summary).values()) if Path(path).is_absolute()
        ),
        folders=[folder],
    )
    if DRAWING in present and edited_files(folder, _KIND, [DRAWING, SUMMARY]) == [DRAWING]:
        warn(f"{folder / DRAWING} was changed, but a drawing is not read, so its edits do not count.")
    versions = {first: pv_map}
    for name in edited_files(folder, _KIND, others):
        versions[name] = replace(pv_map, arrays=_read_arrays(present[name], summary))
    if not (edited := [name for name, one in versions.items() if one.unedited_rows() is None]):
        return pv_map
    unread = f" The edits in {' and '.join(edited[1:])} are not read." if edited[1:] else ""
    warn(f"{folder / edited[0]} was edited after it was written.{unread}")
    return versions[edited[0]]


def _read_arrays(path: Path, summary: Summary) -> GeoDataFrame:
    fields = layer_fields(summary.get("layers", {}))
    if ZONES in summary["files"]:
        fields = {"zone": "str"} | fields
    return read_arrays(path, summary["crs"], fields)


def _read_zones(path: Path, summary: Summary) -> DataFrame:
    zones = read_csv(path, ZONE_TYPES)
    if zones["arrays"].sum() != summary["arrays"]:
        raise InputError(f"Its {ZONES} was edited or cut short, and does not count all arrays.")
    return zones


def _read_gone(path: Path, summary: Summary) -> GeoDataFrame:
    return read_arrays(path, summary["crs"], {})[[*GONE_FIELDS, "geometry"]]


def _grid_of(frame: SamplingFrame | None, arrays: GeoDataFrame, summary: Summary) -> Georeference:
    """Return the grid of a map without a survey, or one over its arrays if that is lost."""
    if frame:
        return frame.grid
    return replace(grid_over(np.nan_to_num(arrays.total_bounds), arrays.crs), placed=summary["placed"])


@library_call()
def write_map(
    pv_map: PVMap, out: Path, formats: Sequence[str] | str, new_raster: Path | None = None
) -> PVMap:
    """Write the files, and return the map as it was written. A ``new_raster`` of probabilities is moved."""
    names = array_file_names(formats)
    check_out(out, FILE_NAMES, pv_map.inputs)
    pv_map.check_unedited()
    pv_map = _for_another_folder(pv_map)
    summary = pv_map.summary.copy()
    replaces_a_check = not summary["sample"] and _holds_a_checked_map(out)
    with result_folder(out, _KIND, stale=FILE_NAMES, keep=replaces_a_check) as stage:
        for name in names:
            write_arrays(stage / name, pv_map.arrays, summary)
        if DRAWING in names:
            summary["dxf_crs"] = drawing_crs(pv_map.arrays, summary).to_string()
        _write_tables(pv_map, stage)
        if file_warnings := issued_warnings():  # They hold for these formats alone, and not for the map.
            summary["file_warnings"] = file_warnings
            pv_map = _redrawn(pv_map, summary)
        _write_pictures(pv_map, stage)
        if new_raster:
            shutil.move(new_raster, stage / PROBABILITIES)
        summary["files"] = [*names, SUMMARY, *(name for name in OPTIONAL_FILES if (stage / name).exists())]
        write_json(stage / SUMMARY, summary)
    pv_map.folders.append(out.absolute())
    raster = out.absolute() / PROBABILITIES if PROBABILITIES in summary["files"] else None
    return replace(pv_map, summary=summary, probabilities=raster, stored_drawing=pv_map._drawing)


def _holds_a_checked_map(folder: Path) -> bool:
    with suppress(KeyError, OSError, TypeError, ValueError):  # There is no summary, or another program's.
        return bool(json.loads((folder / SUMMARY).read_bytes())["sample"])
    return False


def _for_another_folder(pv_map: PVMap) -> PVMap:
    """Return the map without what held for its last folder, and without the paths of an earlier release."""
    stored = pv_map.summary
    summary = stored.copy() if pv_map.survey else without_paths(stored)
    summary.pop("dxf_crs", None)
    had_file_warnings = summary.pop("file_warnings", None)
    shows_paths = any(summary.get(name) != stored.get(name) for name in ("warnings", "unreadable", "aoi"))
    if had_file_warnings or shows_paths:
        return _redrawn(pv_map, summary)
    return replace(pv_map, summary=summary, stored_drawing=pv_map._drawing)


def _redrawn(pv_map: PVMap, summary: Summary) -> PVMap:
    """Return the map with another summary. Without a backdrop, it cannot have a report that shows that."""
    drawing = None if pv_map.backdrop else Drawing(pv_map.overlay, None)
    return replace(pv_map, summary=summary, stored_drawing=drawing)


def _write_tables(pv_map: PVMap, folder: Path) -> None:
    for name, table in ((ZONES, pv_map.zones), (BUILDINGS, pv_map.buildings), (REGISTER, pv_map.register)):
        if table is not None:
            write_csv(folder / name, table, byte_order_mark=True)
    if pv_map.gone is not None:
        write_geojson(folder / GONE, pv_map.gone)
    if pv_map.frame:
        pv_map.frame.save(folder / FRAME)
    if pv_map.survey:
        save_values(folder / SURVEY, pv_map.survey)


def _write_pictures(pv_map: PVMap, folder: Path) -> None:
    if pv_map.overlay:
        (folder / OVERLAY).write_bytes(pv_map.overlay)
    if pv_map.report:
        (folder / REPORT).write_text(pv_map.report, encoding="utf-8", errors="replace")
    if pv_map.backdrop:
        pv_map.backdrop.save(folder / BACKDROP)
    if pv_map.probabilities:
        shutil.copyfile(pv_map.probabilities, folder / PROBABILITIES)
