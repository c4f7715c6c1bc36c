"""Warning when a change of coordinate system moves positions, because its datum shift is not known well."""

import warnings
from collections.abc import Sequence

import numpy as np
from pyproj import CRS
from pyproj.transformer import AreaOfInterest, TransformerGroup

from pvlight.geo.ground import transformer

# Most national systems are tied to WGS 84 only this closely, so no grid would do better.
_USUAL_ACCURACY_M = 1.0


def datum_cautions(source: CRS, target: CRS, xy: Sequence[float], what: str, cure: str) -> list[str]:
    """Return a message if PROJ converts ``source`` to ``target`` worse than it could, or else none.

    Args:
        xy: Where the conversion is used, in the coordinates of ``source``.
        what: What is converted, as the subject of the message.
        cure: How to do without the conversion.
    """
    place = transformer(source, "EPSG:4326").transform(xy[0], xy[1])
    if source == target or not np.isfinite(place).all():
        return []
    place = (place[0] + 180) % 360 - 180, place[1]  # Some rasters count longitudes from 0 to 360.
    # Older releases of PROJ find no datum shift for an area that is a single point.
    west, south, east, north = np.clip([place, np.add(place, 1e-4)], (-180, -90), (180, 90)).ravel()
    with warnings.catch_warnings(action="ignore"):  # pyproj warns of a missing grid in its own words.
        group = TransformerGroup(source, target, area_of_interest=AreaOfInterest(west, south, east, north))
    used, systems = next(iter(group.transformers), None), f"from {source.name!r} to {target.name!r}"
    is_guess = used is None or "ballpark" in used.description.lower()
    # Systems on the ellipsoids of satellite geodesy nearly always have a datum close to WGS 84.
    is_modern = all(crs.ellipsoid and crs.ellipsoid.semi_major_metre == 6378137 for crs in (source, target))
    error = "a metre or two, and rarely far more" if is_modern else "100 m or more"
    if not group.best_available and (is_guess or (used and used.accuracy > _USUAL_ACCURACY_M)):
        error = error if used is None or is_guess else f"{used.accuracy:g} m"
        grids = [grid.short_name for grid in group.unavailable_operations[0].grids if not grid.available]
        return [
            f"{what} may be off by {error}, because the best datum shift {systems} needs a grid that is "
            f"missing. Put {' and '.join(grids)} from cdn.proj.org into the folder that "
            f"`pyproj -v` shows as user_data_dir, or {cure}."
        ]
    if is_guess:
        return [
            f"{what} may be off by {error}, because no datum shift is known {systems}. Name a coordinate "
            "system with its datum, by its EPSG code: with --source-crs for an image, or in a vector file."
        ]
    return []
