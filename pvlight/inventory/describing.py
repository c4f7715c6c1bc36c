"""Adding what the further inputs say to a map's arrays, its zones and its summary."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from geopandas import GeoDataFrame
from pandas import DataFrame, Series

from pvlight.errors import warn_each
from pvlight.inventory.buildings import building_totals, main_buildings
from pvlight.inventory.changes import Search
from pvlight.inventory.layers import Layers
from pvlight.inventory.roofs import FACES, WHY_ASSUMED, face_table, roof_summary, surface_cautions
from pvlight.inventory.zones import Zones


@dataclass
class Tables:
    """A map's tables, with their shapes still in pixels."""

    arrays: GeoDataFrame
    zones: DataFrame | None
    summary: dict[str, Any]
    buildings: DataFrame | None = field(default=None, kw_only=True)
    gone: GeoDataFrame | None = field(default=None, kw_only=True)


def describe(
    tables: Tables,
    layers: Layers,
    zones: Zones | None,
    search: Search,
    own_ids: Series | None = None,
) -> None:
    """Add to ``tables``, whose arrays have been measured with the same ``layers``.

    Args:
        own_ids: The ids that arrays keep if the earlier map does not have them.
    """
    if not layers.sources:
        return
    arrays, summary, cautions = tables.arrays, tables.summary, list(layers.cautions)
    outlines = arrays.geometry.to_numpy()
    summary["layers"] = layers.sources.to_dict()
    if layers.surface:
        summary |= roof_summary(arrays)
        cautions += warn_each(surface_cautions(layers.surface, arrays))
    if layers.weather:
        _add_yields(tables, layers, zones)
    if layers.buildings:
        shares = layers.buildings.shares(outlines)
        arrays["building"] = main_buildings(shares, len(arrays))
        tables.buildings, totals = building_totals(
            arrays, shares, has_zones=zones is not None, has_yields=bool(layers.weather)
        )
        summary |= totals
    if layers.earlier:
        changes = layers.earlier.compare(arrays, search, own_ids)
        arrays[list(changes.fields)], tables.gone, summary["change"] = changes
        if unseen := changes.summary["new_outside_previous"]:
            cautions += warn_each(
                [f"{unseen:,} of the new arrays lie where the earlier map did not search. They may be old."]
            )
    summary["warnings"] = [*summary["warnings"], *cautions]
    kept = arrays.columns.drop([FACES, WHY_ASSUMED, "geometry"], errors="ignore")
    tables.arrays = arrays[[*kept, "geometry"]]


def _add_yields(tables: Tables, layers: Layers, zones: Zones | None) -> None:
    from pvlight.inventory.energy import assumed_azimuth_deg, yearly_output  # These need the extra `yield`.

    assert layers.weather
    arrays, weather, losses = tables.arrays, layers.weather, layers.sources.losses_percent
    numbers = zones.numbers(arrays["zone"]) if zones else np.zeros(len(arrays), int)
    count = len(zones.names) + 1 if zones else 1
    output = yearly_output(weather, face_table(arrays), numbers, count, losses)
    arrays["kwh_per_year"] = output.kwh.round(1)
    if (table := tables.zones) is not None:
        by_zone = {
            "kwh_per_year": np.bincount(numbers, arrays["kwh_per_year"], count).round(1),
            "peak_kw": output.zone_peaks_kw.round(2),
        }
        for name, values in by_zone.items():
            table[name] = Series(values, dtype=float).reindex(table.index).mask(table["arrays"].isna())
    tables.summary |= {
        "kwh_per_year": round(float(arrays["kwh_per_year"].sum()), 1),
        "peak_kw": round(output.peak_kw, 2),
        "weather": {
            "file": weather.name,
            "latitude": weather.latitude,
            "longitude": weather.longitude,
            "losses_percent": float(losses),
            "assumed_azimuth_deg": assumed_azimuth_deg(weather),
        },
    }
