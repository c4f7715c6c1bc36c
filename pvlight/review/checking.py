"""Making sure that a review is the sample that was drawn, because any other would bias the estimate."""

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import Series, to_numeric

from pvlight.errors import InputError, listed
from pvlight.inventory.frame import SamplingFrame
from pvlight.review.design import Draw

# Saving in another coordinate system moves a corner by far less, and dragging a plot by far more.
_MOVED_M = 0.05
_YES, _NO = ["true", "1", "1.0", "yes", "t", "y", "x"], ["false", "0", "0.0", "no", "f", "n", ""]


def verify_plots(plots: GeoDataFrame, frame: SamplingFrame) -> tuple[int, Series]:
    """Return the seed, and whether each plot is checked, in their order. Refuse plots that were changed."""
    if missing := [name for name in ("plot", "checked", "sample") if name not in plots]:
        raise InputError(
            f"The review's plots have no field {missing[0]}. Keep the fields that they came with."
        )
    if plots.crs is None or plots.empty:
        raise InputError("The review has no plots, or they name no coordinate system. Draw a new sample.")
    numbers = to_numeric(plots["plot"], errors="coerce")
    if numbers.isna().any() or plots["sample"].isna().any() or numbers.duplicated().any():
        raise InputError(
            "A plot was added, copied or split, and only those that were drawn can count. Undo that. If it "
            "is the outline of an array, draw it in the layer arrays."
        )
    names = plots["sample"].astype(str).unique()
    map_name, _, seed = names[0].partition("-")
    if len(names) > 1 or map_name != frame.name or not seed.isdecimal():
        raise InputError(
            "The review was drawn from another map, or mixes several samples. Give the map that it was drawn "
            "from. A map that was made again with other settings needs a new sample."
        )
    plots = plots.iloc[np.argsort(numbers.to_numpy())]
    if deleted := set(range(1, len(plots) + 1)) - set(numbers):
        raise InputError(
            f"Plot {min(deleted)} was deleted, which would bias the estimate. Restore it. To stop early, "
            "leave the last plots unchecked instead."
        )
    drawn = frame.polygons(Draw.of(frame.weights, len(plots), int(seed)).plots)
    shapes = shapely.make_valid(frame.grid.to_pixels(plots.geometry.to_numpy(), plots.crs))
    # The area between two outlines, over their length, is their mean distance.
    distances = shapely.area(shapely.symmetric_difference(drawn, shapes[: len(drawn)])) / shapely.length(
        drawn
    )
    if len(moved := np.flatnonzero(~(distances * frame.grid.pixel_m2**0.5 < _MOVED_M / 2)) + 1):
        raise InputError(
            f"Plot {listed(moved)} was moved or reshaped, which would bias the estimate. Undo that, or copy "
            f"the plot from a new sample with --seed {seed}. Correct only the layer arrays."
        )
    ticks = plots["checked"].astype(object).fillna("").astype(str).str.strip().str.lower()
    if len(odd := ticks[~ticks.isin(_YES + _NO)]):
        raise InputError(f"A plot's field checked holds {odd.iloc[0]!r}. It must be true or false.")
    return int(seed), ticks.isin(_YES)


def count_checked(is_checked: Series) -> int:
    """Return how many plots are checked, and refuse a gap among them."""
    if not (count := int(is_checked.sum())):
        raise InputError(
            "No plot is checked. Correct the arrays in each plot, tick its field checked, and save."
        )
    last = np.flatnonzero(is_checked)[-1]
    if len(skipped := np.flatnonzero(~is_checked.to_numpy()[:last]) + 1):
        raise InputError(
            f"Plot {listed(skipped)} was skipped, but later plots are checked. That biases the estimate. "
            f"Check it as well as you can, or untick every plot after {skipped[0]}."
        )
    return count
