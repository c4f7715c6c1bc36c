"""The data of the report's map, which `templates/map.js` draws, within a given number of bytes.

Positions are whole decimetres to the right and down, with north up. The shapes and their figures are JSON,
compressed, where an array takes some 25 bytes. If they do not fit, the smaller arrays become rectangles, then
the lesser figures are left out, and only then the smallest arrays.
"""

import base64
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series, concat

from pvlight.geo.georeference import Georeference
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Polygons
from pvlight.inventory.arrays import EXISTENCE
from pvlight.inventory.backdrop import Backdrop, Patch
from pvlight.inventory.pictures import shrunk
from pvlight.inventory.summary import Summary
from pvlight.inventory.zones import Zones

_UNITS_PER_M = 10
_MAX_TEXT = 80
# The arrays leave this much room for the panels.
_PANEL_BYTES = 1_000_000
# A corner takes about this many bytes in the page, and an array with its figures at least the second number.
_CORNER_BYTES, _ARRAY_BYTES = 3, 12
# Where the others become rectangles, the largest arrays keep their outlines up to this many corners.
_KEPT_CORNERS = 50_000
_MAX_ZONE_POLYGONS, _MAX_ZONE_CORNERS = 2000, 100_000
# These groups of figures give way, one after the other.
_LESSER_FIGURES = (
    ["Building", "Plant"],
    ["Existence probability (%)", "Modules", "Area (m²)", "Tilt (°)", "Azimuth (°)"],
)
# A plant that was not seen is a diamond of this radius.
_MARK_M = 3
# These differ in lightness too, and from roofs and plants.
_COLOURS = {
    "outlined": "#FFE600",
    "doubtful": "#FF00E6",
    "checked by a person": "#00F0C8",
    "not in the register": "#FF5A1F",
    "registered, but not seen": "#3C8CFF",
}


class ZoomMap(NamedTuple):
    """The ``data`` for the script, the colour of each kind of shape, and what was left out to fit."""

    data: dict[str, Any]
    legend: dict[str, str]
    notes: list[str]


def zoom_map(
    arrays: GeoDataFrame,
    unseen: GeoDataFrame | None,
    zones: Zones | None,
    summary: Summary,
    grid: Georeference,
    backdrop: Backdrop,
    max_bytes: int,
) -> ZoomMap:
    """Return the map of ``arrays``, and of the register's ``unseen`` plants, all in ``grid``'s pixels."""
    matrix = page_matrix(grid)
    features = _array_features(arrays, summary)
    if unseen is not None and len(unseen):
        features = concat([features, _plant_features(unseen, grid)], ignore_index=True)
    if "Zone" in features:  # Arrays of one zone compress better together.
        features = features.sort_values("Zone", kind="stable")
    shapes = shapely.transform(features.pop("geometry").to_numpy(), lambda xy: xy @ matrix.T)
    legend = {kind: colour for kind, colour in _COLOURS.items() if (features["kind"] == kind).any()}
    features["kind"] = features["kind"].map(dict(zip(legend, range(len(legend)), strict=True)))
    zone_data = _packed(_zone_data(zones, matrix))
    max_bytes -= len(zone_data)

    panel_bytes = min(_PANEL_BYTES, _size(backdrop.panels))
    feature_data, notes = _fitted(features, shapes, max_bytes - panel_bytes)
    max_bytes -= len(feature_data)
    panels = _reduced(backdrop.panels, max_bytes)
    room = max_bytes - _size(panels)
    count = int((np.cumsum([_size([one]) for one in backdrop.close_ups]) <= room).sum())
    data = {
        "unitsPerMetre": _UNITS_PER_M,
        "pixelMatrix": matrix.T.ravel().tolist(),
        "colours": list(legend.values()),
        "features": feature_data,
        "zones": zone_data,
        "panels": [_picture_data(one) for one in panels],
        "closeUps": [_picture_data(one) for one in backdrop.close_ups[:count]],
    }
    return ZoomMap(data, legend, notes)


def page_matrix(grid: Georeference) -> NDArray[np.float64]:
    """Return the 2 × 2 matrix from the pixels of ``grid`` to the map's positions."""
    return np.diag([_UNITS_PER_M, -_UNITS_PER_M]) @ grid.upright_step()


def _array_features(arrays: GeoDataFrame, summary: Summary) -> DataFrame:
    """Return each array's name, kind and shape, and its figures under their labels."""
    is_reviewed = arrays["reviewed"].eq(True) if summary["sample"] else Series(False, arrays.index)
    existence = arrays[EXISTENCE].mask(is_reviewed)
    kinds = Series("outlined", arrays.index).mask(existence < 0.5, "doubtful")
    kinds = kinds.mask(is_reviewed, "checked by a person")
    figures = {
        "Capacity (kWp)": arrays["kwp"].round(2),
        "Modules": arrays["modules"],
        "Area (m²)": _whole(arrays["area_m2"]),
    }
    if "assumed_tilt_share" in summary:
        figures["Tilt (°)"] = _whole(arrays["tilt_deg"].where(arrays["tilt_source"] == "dsm"))
        figures["Azimuth (°)"] = _whole(arrays["azimuth_deg"]) % 360
    if "weather" in summary:
        figures["Yield (kWh a year)"] = _whole(arrays["kwh_per_year"].round(-1))
    figures["Existence probability (%)"] = _whole(100 * existence.clip(upper=0.99))
    if summary["sample"]:
        figures["Checked"] = is_reviewed.map({True: "by a person", False: "nobody looked at all of it"})
    for label, field, is_known in (
        ("Zone", "zone", "zone" in arrays),
        ("Building", "building", "buildings" in summary),
        ("Since the earlier map", "status", "change" in summary),
        ("Register", "register_status", "register" in summary),
        ("Plant", "plant", "register" in summary),
    ):
        if is_known:
            figures[label] = _short(arrays[field])
    if "register" in summary:
        figures["Register"] = figures["Register"].str.replace("_", " ")
        kinds = kinds.mask(arrays["register_status"] == "unregistered", "not in the register")
    names = "Array " + _short(arrays["id"])
    return DataFrame({"name": names, "kind": kinds, "geometry": arrays.geometry.to_numpy(), **figures})


def _plant_features(unseen: GeoDataFrame, grid: Georeference) -> DataFrame:
    marks = shapely.buffer(unseen.geometry.to_numpy(), _MARK_M / grid.pixel_m2**0.5, quad_segs=1)
    fields = {"kind": "registered, but not seen", "geometry": marks, "Register": "not seen"}
    return DataFrame(
        {"name": "Plant " + _short(unseen["plant"]), "Capacity (kWp)": unseen["register_kwp"], **fields}
    )


def _whole(values: Series) -> Series:
    return values.astype(float).round().astype("Int64")


def _short(values: Series) -> Series:
    return as_text(values).astype("string").str.slice(0, _MAX_TEXT)


def _fitted(features: DataFrame, shapes: Polygons, max_bytes: int) -> tuple[str, list[str]]:
    """Return the fullest version of the features that fits, and what it leaves out."""
    versions = (
        (_packed(_feature_data(*version)), notes)
        for *version, notes in _versions(features, shapes, max_bytes)
    )
    return next((packed, notes) for packed, notes in versions if len(packed) <= max_bytes)


def _versions(
    features: DataFrame, shapes: Polygons, max_bytes: int
) -> Iterator[tuple[DataFrame, Polygons, list[str]]]:
    """Yield ever smaller versions of the features. Those that cannot fit in ``max_bytes`` are skipped."""
    corners = shapely.get_num_coordinates(shapes)
    if _CORNER_BYTES * corners.sum() + _ARRAY_BYTES * len(shapes) < max_bytes:
        yield features, shapes, []
    largest_first = np.argsort(-shapely.area(shapes), kind="stable")
    count = min(len(shapes), max_bytes // _ARRAY_BYTES)
    plain = largest_first[np.cumsum(corners[largest_first]) > _KEPT_CORNERS][:count]
    shapes = shapes.copy()
    shapes[plain] = shapely.oriented_envelope(shapes[plain])
    notes = ["To keep this file small, the map draws the smaller arrays as rectangles."]
    if count == len(shapes):
        yield features, shapes, notes
    for figures in _LESSER_FIGURES:
        if labels := [label for label in figures if label in features]:
            features = features.drop(columns=labels)
            notes = [notes[0], "It leaves out some figures, which the file of the arrays has."]
            if count == len(shapes):
                yield features, shapes, notes
    while count:
        count = count * 3 // 4
        kept = np.sort(largest_first[:count])
        yield features.iloc[kept], shapes[kept], [*notes, f"It shows only the {count:,} largest arrays."]


def _feature_data(features: DataFrame, shapes: Polygons) -> dict[str, Any]:
    columns = {
        label: column.astype(object).where(column.notna(), None).tolist()
        for label, column in features.items()
        if column.notna().any()
    }
    names, kinds = columns.pop("name", []), columns.pop("kind", [])
    return {"names": names, "kinds": kinds, "figures": columns, "shapes": _shape_data(shapes)}


def _shape_data(shapes: Polygons) -> dict[str, list[int]]:
    """Return the shapes as small numbers, which compress well.

    A ring's first corner is a step from that of the ring before, and each other corner from the one before
    it. The fourth corner of a parallelogram follows from the others, so it is left out and the count is 0.
    """
    parts, owners = shapely.get_parts(shapes, return_index=True)
    rings, ring_parts = shapely.get_rings(parts, return_index=True)
    xy, ring_numbers = shapely.get_coordinates(rings, return_index=True)
    counts = np.bincount(ring_numbers, minlength=len(rings)) - 1
    starts = np.cumsum(counts + 1) - counts - 1
    misfits = xy[starts] - xy[starts + 1] + xy[starts + 2] - xy[starts + 3]
    is_parallelogram = (counts == 4) & (np.abs(misfits).max(axis=1, initial=0) < 0.5)
    places = np.arange(len(xy)) - starts[ring_numbers]
    is_stored = (places > 0) & (places < (counts - is_parallelogram)[ring_numbers])
    xy = xy.round().astype(int)
    moves = np.diff(xy[starts], axis=0, prepend=np.zeros((1, 2), int))
    return {
        "rings": np.bincount(owners[ring_parts], minlength=len(shapes)).tolist(),
        "corners": np.where(is_parallelogram, 0, counts).tolist(),
        "x": moves[:, 0].tolist(),
        "y": moves[:, 1].tolist(),
        "steps": (xy[is_stored] - xy[np.flatnonzero(is_stored) - 1]).ravel().tolist(),
    }


def _zone_data(zones: Zones | None, matrix: NDArray[np.float64]) -> dict[str, Any]:
    """Return the zones' polygons, the largest first, each with its name and a place for that."""
    if zones is None:
        return {"names": [], "labels": [], "shapes": _shape_data(np.array([], object))}
    parts, numbers = shapely.get_parts(zones.polygons, return_index=True)
    largest = np.argsort(-shapely.area(parts), kind="stable")[:_MAX_ZONE_POLYGONS]
    largest = largest[shapely.area(parts[largest]) > 0]
    # A hole is the border of another zone, which is drawn with that zone.
    polygons = shapely.transform(parts[largest], lambda xy: xy @ matrix.T)
    borders, tolerance = shapely.polygons(shapely.get_exterior_ring(polygons)), 1
    while shapely.get_num_coordinates(borders).sum() > _MAX_ZONE_CORNERS:
        borders, tolerance = shapely.simplify(borders, tolerance), 4 * tolerance
    return {
        "names": [zones.names[owner][:_MAX_TEXT] for owner in zones.owners[numbers[largest]]],
        "labels": shapely.get_coordinates(shapely.point_on_surface(polygons)).round().tolist(),
        "shapes": _shape_data(borders),
    }


def _packed(data: dict[str, Any]) -> str:
    text = json.dumps(data, separators=(",", ":"))
    # Short repeats among digits are mere chance, and this strategy spends no bytes on them.
    packer = zlib.compressobj(strategy=zlib.Z_FILTERED)
    return base64.b64encode(packer.compress(text.encode()) + packer.flush()).decode()


def _size(patches: Sequence[Patch]) -> int:
    """Return the bytes that the pictures take in the page, with their bounds."""
    return sum(math.ceil(len(one.jpeg) * 4 / 3) + 100 for one in patches)


def _reduced(panels: Sequence[Patch], max_bytes: int) -> Sequence[Patch]:
    reduced, scale = panels, 1.0
    while _size(reduced) > max_bytes:
        scale *= min(0.9, math.sqrt(max_bytes / _size(reduced)))
        reduced = [
            Patch.of(one.bounds, shrunk(one.picture, math.ceil(scale * max(one.picture.size))))
            for one in panels
        ]
    return reduced


def _picture_data(patch: Patch) -> dict[str, Any]:
    return {"bounds": patch.bounds, "jpeg": base64.b64encode(patch.jpeg).decode()}
