"""Drawing the plots of a map that a person should check."""

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import concat

from pvlight.errors import InputError, check_range, own_warning_filters
from pvlight.files import PathLike
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.measuring import EXISTENCE
from pvlight.inventory.overlaps import polygonal
from pvlight.inventory.pvmap import PVMap, read_map
from pvlight.review.checking import verify_plots
from pvlight.review.design import Draw
from pvlight.review.review import Review, as_review

MAX_PLOTS = 100_000


@own_warning_filters()
def draw_sample(
    pv_map: PVMap | PathLike, plots: int = 100, seed: int = 0, *, extend: Review | PathLike | None = None
) -> Review:
    """Draw random plots of 20 m from all the ground that was searched, for a person to check.

    Plots where the map is in doubt are drawn more often. The first k plots are a valid sample for any k, so
    the check may stop early, and a larger sample with the same seed begins with the same plots.

    Args:
        pv_map: A map that `vectorize` made, or its folder.
        plots: How many plots to draw. A map with fewer gives all of them.
        seed: The seed of the draw.
        extend: An earlier review of this map, or its path. Its plots, corrections and seed are kept, and
            further plots are added until there are `plots` in all.

    Examples:
        >>> import pvlight
        >>> review = pvlight.draw_sample(pvlight.vectorize("ortho.tif", "best.ckpt"), plots=3)
        >>> review.plots[["plot", "checked"]]
           plot  checked
        0     1    False
        1     2    False
        2     3    False
    """
    check_range("--plots", plots, 1, MAX_PLOTS)
    check_range("--seed", seed, 0, 2**32 - 1)
    if plots % 1 or seed % 1:
        raise InputError("--plots and --seed must be whole numbers.")
    pv_map, frame = sampled_map(pv_map)
    earlier = None if extend is None else as_review(extend)
    own_seed, kept = (verify_plots(earlier.plots, frame)[0], len(earlier.plots)) if earlier else (seed, 0)
    if seed not in (0, own_seed):
        raise InputError(f"The review has the seed {own_seed}. Leave out --seed, or choose another folder.")
    seed = int(own_seed)
    if kept >= min(plots, len(frame.cells)):
        raise InputError(
            f"The review already has {kept:,} of the map's {len(frame.cells):,} plots. To draw more, give "
            "the new total as --plots. For a new sample, choose another folder."
        )
    drawn, crs = Draw.of(frame.weights, int(plots), seed).plots[kept:], pv_map.arrays.crs
    polygons, numbers = (
        frame.grid.project(polygonal(frame.polygons(drawn)), crs),
        np.arange(len(drawn)) + kept + 1,
    )
    new = GeoDataFrame(
        {"plot": numbers, "checked": False, "sample": f"{frame.name}-{seed}"}, geometry=polygons, crs=crs
    )

    # The arrays are cut at the plots' edges, so that the review shows just what counts.
    owners, found = pv_map.arrays.sindex.query(polygons, predicate="intersects")
    pieces = polygonal(shapely.intersection(polygons[owners], pv_map.arrays.geometry.to_numpy()[found]))
    fields = {"plot": numbers[owners], EXISTENCE: pv_map.arrays[EXISTENCE].to_numpy()[found]}
    arrays = GeoDataFrame(fields, geometry=pieces, crs=crs)[shapely.area(pieces) > 0].explode(
        ignore_index=True
    )
    if not earlier:
        return Review(new, arrays)
    pairs = (earlier.plots, new), (earlier.arrays, arrays)
    return Review(*(concat([old, more.to_crs(old.crs)], ignore_index=True) for old, more in pairs))


def sampled_map(pv_map: PVMap | PathLike) -> tuple[PVMap, SamplingFrame]:
    """Return the map and its frame, and refuse a map that a sample cannot vouch for."""
    pv_map = pv_map if isinstance(pv_map, PVMap) else read_map(pv_map)
    if pv_map.summary.get("sample"):
        raise InputError(
            "This map already has the corrections of a review. Give the map that it was made from."
        )
    if pv_map.frame is None:
        raise InputError(
            "This map does not record the ground that was searched: `measure` or an earlier release made it, "
            "or its sampling.npz is missing. Make it with `pvlight vectorize`."
        )
    if not len(pv_map.frame.cells):
        raise InputError("No pixel of this map was searched, so it has no plots to draw.")
    pv_map.check_unedited()
    return pv_map, pv_map.frame
