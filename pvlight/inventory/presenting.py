"""A map's overlay and its report."""

import io
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import DataFrame
from PIL import Image

from pvlight.geo.exports import known_of
from pvlight.geo.georeference import CRS, Georeference
from pvlight.inventory.backdrop import Backdrop, Patch
from pvlight.inventory.measuring import EXISTENCE
from pvlight.reports.cards import card_picture, contact_sheet
from pvlight.reports.map_page import Card, map_page
from pvlight.reports.overlay import overlay
from pvlight.reports.rounding import rough
from pvlight.reports.totals import headline

_CARDS = 8


def card_arrays(arrays: GeoDataFrame) -> dict[str, GeoDataFrame]:
    """Choose the arrays to show: the largest, and those with the most capacity that may be false."""
    chosen = {"The largest arrays": arrays.nlargest(_CARDS, "area_m2")}
    # Another tool's probability raster has only the pixels' probabilities to go by.
    doubt = 1 - arrays[EXISTENCE].fillna(arrays["mean_probability"])
    at_risk = (doubt * arrays["area_m2"] ** 0.5)[doubt > 0].drop(
        chosen["The largest arrays"].index, errors="ignore"
    )
    return chosen | {"The most doubtful of the other arrays": arrays.loc[at_risk.nlargest(_CARDS).index]}


def present(
    arrays: GeoDataFrame,
    zones: DataFrame | None,
    buildings: DataFrame | None,
    summary: Mapping[str, Any],
    grid: Georeference,
    backdrop: Backdrop,
) -> tuple[bytes, str]:
    """Return the overlay as a PNG file and the report as HTML. The ``arrays`` are in pixels of ``grid``."""
    step, patches = grid.upright_step(), [*backdrop.panels, *backdrop.close_ups]
    panels = [_panel(arrays, summary, grid, patch, len(backdrop.panels) == 1) for patch in backdrop.panels]
    png = io.BytesIO()
    with ThreadPoolExecutor(1) as other_core:
        saved = other_core.submit(contact_sheet(panels).save, png, "png", compress_level=1)
        cards = {
            title: [
                Card(
                    one,
                    list(known_of(one, summary)),
                    _place(grid, one["geometry"]),
                    card_picture(one["geometry"], patches, step),
                )
                for one in chosen.to_dict("records")
            ]
            for title, chosen in card_arrays(arrays).items()
        }
        page = map_page(summary, zones, buildings, panels, cards)
        saved.result()
    return png.getvalue(), page


def _panel(
    arrays: GeoDataFrame, summary: Mapping[str, Any], grid: Georeference, patch: Patch, is_whole_map: bool
) -> Image.Image:
    bounds, picture = patch
    if is_whole_map:
        caption = f"{len(arrays):,} arrays, {headline(summary)}"
    else:
        arrays = arrays[arrays.intersects(shapely.box(*bounds))]
        place = _place(grid, shapely.box(*bounds)) or "One part"
        caption = f"{place}: {len(arrays):,} arrays, outlined as {rough(arrays['kwp'].sum())} kWp"
    caption += "" if summary["complete"] else " (incomplete)"
    # An array that a person added has no existence probability, and is drawn as a sure one.
    shades = arrays[EXISTENCE].fillna(1).to_numpy() if arrays[EXISTENCE].notna().any() else None
    side = 10 if is_whole_map else 6
    return overlay(picture, bounds, arrays.geometry.to_numpy(), shades, grid.upright_step(), caption, side)


def _place(grid: Georeference, shape: shapely.Geometry) -> str | None:
    (point,) = grid.project(np.array([shape.centroid]), CRS("EPSG:4326"))
    return f"{point.y:.5f}, {point.x:.5f}" if grid.placed else None
