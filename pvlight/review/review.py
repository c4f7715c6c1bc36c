"""The plots of a map that a person checks: drawing them, their GeoPackage, and verifying the sample.

Plots are drawn by priority sampling, so that the first k plots are a valid sample for every k.

Each plot gets the rank u / weight, with u uniform on (0, 1], and plots are taken from the lowest rank up.
If the first plot that was not taken has the rank r, each plot's inclusion probability counts as
min(1, r × weight). Weighting by its inverse gives unbiased totals and variances (Duffield, Lund and Thorup,
"Priority sampling for estimation of arbitrary subset sums", Journal of the ACM 54(6), 2007).

A review counts only if it is the sample that was drawn, because any other would bias the estimate.
"""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import concat, to_numeric

from pvlight import formats
from pvlight.errors import InputError, check_range, library_call, listed, warn
from pvlight.files import PathLike, atomic_outputs, check_path
from pvlight.geo.exports import read_layer, write_geopackage
from pvlight.geo.vectors import Polygons
from pvlight.inventory.arrays import EXISTENCE, polygonal
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.pvmap import PVMap, read_map

FILE = "review.gpkg"
INSTRUCTIONS = (
    "Go through the plots in the order of their numbers, and skip none. Inside each plot, make the layer "
    "arrays cover all PV and nothing else. Then tick the plot's field checked."
)
MAX_PLOTS = 100_000
# Saving in another coordinate system moves a corner by far less, and dragging a plot by far more.
_MOVED_M = 0.05
_YES, _NO = ["true", "1", "1.0", "yes", "t", "y", "x"], ["false", "0", "0.0", "no", "f", "n", ""]


@dataclass(eq=False, repr=False)
class Review:
    """A random sample of a map's ground, for a person to correct. `draw_sample` returns one.

    Write it to correct it in QGIS, or change or replace its two GeoDataFrames in a script.

    Attributes:
        plots: The plots. `plot` is the order to check them in, the boolean `checked` says that this was done,
            and `sample` names the map and the seed.
        arrays: The outlines of the PV in the plots. Only what lies inside a checked plot counts.

    Examples:
        >>> import pvlight
        >>> review = pvlight.draw_sample(pvlight.vectorize("ortho.tif", "best.ckpt"), plots=10)
        >>> review.plots["checked"] = True
        >>> review
        Review(10 plots, 10 checked, ... arrays)
    """

    plots: GeoDataFrame
    arrays: GeoDataFrame

    @library_call()
    def write(self, out: PathLike) -> Path:
        """Write `review.gpkg` with the layers `plots` and `arrays`, and return its path.

        An earlier review in that place is kept, as `review.1.gpkg` or under the next free number.

        Args:
            out: The folder, which is made if needed, or else the path of the GeoPackage.
        """
        path = review_path(out)
        if path.with_name(f"{path.name}-wal").exists():
            raise InputError(f"{path} is open in another program. Save your edits there, and close it.")
        about = {"format": str(formats.REVIEW.number), "DESCRIPTION": INSTRUCTIONS}
        with atomic_outputs(path.parent) as stage:
            layers = {"plots": (self.plots, "plots"), "arrays": (self.arrays, "arrays")}
            write_geopackage(stage / path.name, layers, about, "MultiPolygon")
            if path.exists():
                names = (path.with_suffix(f".{number}.gpkg") for number in count(1))
                kept = next(name for name in names if not name.exists())
                warn(f"{path} is written anew. The earlier file is kept whole, as {kept.name}.")
                path.rename(kept)
        return path

    def __repr__(self) -> str:
        checked = int((self.plots["checked"] == 1).sum())
        return f"Review({len(self.plots):,} plots, {checked:,} checked, {len(self.arrays):,} arrays)"


@dataclass(frozen=True)
class Draw:
    """The indices of the ``plots`` that were drawn, in their order, and the ``rank`` of the next one."""

    plots: NDArray[np.intp]
    rank: float
    seed: int

    @classmethod
    def of(cls, weights: NDArray[np.float64], count: int, seed: int) -> Self:
        # NumPy keeps a bit generator's raw stream the same in all versions, but not its distributions.
        ranks = (np.random.PCG64(seed).random_raw(len(weights)) + 1.0) / 2.0**64 / weights
        lowest = np.argpartition(ranks, min(count, len(ranks) - 1))[: count + 1]
        order = lowest[np.argsort(ranks[lowest])]
        next_rank = float(ranks[order[count]]) if count < len(ranks) else np.inf
        return cls(order[:count], next_rank, seed)


@library_call()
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
    kept = 0
    if earlier:
        own_seed = _verified_seed(earlier.plots, frame)
        if seed not in (0, own_seed):
            raise InputError(
                f"The review has the seed {own_seed}. Leave out --seed, or choose another folder."
            )
        seed, kept = own_seed, len(earlier.plots)
    if kept >= min(plots, len(frame.cells)):
        raise InputError(
            f"The review already has {kept:,} of the map's {len(frame.cells):,} plots. To draw more, give "
            "the new total as --plots. For a new sample, choose another folder."
        )
    draw, crs = Draw.of(frame.weights, int(plots), int(seed)), pv_map.arrays.crs
    polygons = frame.grid.project(polygonal(frame.polygons(draw.plots[kept:])), crs)
    fields = {
        "plot": np.arange(kept, len(draw.plots)) + 1,
        "checked": False,
        "sample": f"{frame.name}-{draw.seed}",
    }
    new_plots = GeoDataFrame(fields, geometry=polygons, crs=crs)
    new_arrays = _arrays_in(new_plots, pv_map.arrays)
    if not earlier:
        return Review(new_plots, new_arrays)
    return Review(_appended(earlier.plots, new_plots), _appended(earlier.arrays, new_arrays))


def _arrays_in(plots: GeoDataFrame, arrays: GeoDataFrame) -> GeoDataFrame:
    """Cut the arrays at the plots' edges, so that the review shows just what counts."""
    pieces = cut_by(plots.geometry.to_numpy(), arrays.geometry.to_numpy()).sort_values(["plot", "shape"])
    fields = {
        "plot": plots["plot"].to_numpy()[pieces["plot"]],
        EXISTENCE: arrays[EXISTENCE].to_numpy()[pieces["shape"]],
    }
    return GeoDataFrame(fields, geometry=pieces.geometry.to_numpy(), crs=plots.crs).explode(ignore_index=True)


def _appended(earlier: GeoDataFrame, more: GeoDataFrame) -> GeoDataFrame:
    return concat([earlier, more.to_crs(earlier.crs)], ignore_index=True)


def cut_by(plots: Polygons, shapes: Polygons) -> GeoDataFrame:
    """Return the piece of each ``shape`` in each ``plot`` that it overlaps."""
    shape, plot = shapely.STRtree(plots).query(shapes, predicate="intersects")
    pieces = polygonal(shapely.intersection(plots[plot], shapes[shape]))
    return GeoDataFrame({"plot": plot, "shape": shape}, geometry=pieces)[shapely.area(pieces) > 0]


def sampled_map(pv_map: PVMap | PathLike) -> tuple[PVMap, SamplingFrame]:
    """Return the map and its frame, and refuse a map that a sample cannot vouch for."""
    pv_map = pv_map if isinstance(pv_map, PVMap) else read_map(pv_map)
    if pv_map.summary["sample"]:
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


def review_path(place: PathLike) -> Path:
    """Return the review's file, given that file or its folder."""
    path = Path(place)
    return path if path.suffix.lower() == ".gpkg" or path.is_file() else path / FILE


def as_review(review: Review | PathLike) -> Review:
    """Return the review, read from its file or folder if it is a path. Field names are in lower case."""
    if not isinstance(review, Review):
        check_path("The review", review, "a Review")
        if not (path := review_path(review)).is_file():
            raise InputError(f"There is no review {path}. Draw one with `pvlight sample MAP OUT`.")
        (plots, about), (arrays, _) = read_layer(path, "plots"), read_layer(path, "arrays")
        formats.REVIEW.migrate({"format": int(about.get("format", 1))})
        review = Review(plots, arrays)
    if not all(isinstance(one, GeoDataFrame) for one in (review.plots, review.arrays)):
        raise InputError("A review's plots and arrays must be GeoDataFrames.")
    return Review(_in_lower_case(review.plots), _in_lower_case(review.arrays))


def _in_lower_case(layer: GeoDataFrame) -> GeoDataFrame:
    return layer.rename(columns=lambda name: str(name).lower()).set_geometry(layer.geometry.name.lower())


def checked_draw(plots: GeoDataFrame, frame: SamplingFrame) -> Draw:
    """Return the draw of the plots that are checked, and refuse a sample that was changed or has a gap."""
    seed = _verified_seed(plots, frame)
    ticks = _in_order(plots)["checked"].astype(object).fillna("").astype(str).str.strip().str.lower()
    if len(odd := ticks[~ticks.isin(_YES + _NO)]):
        raise InputError(f"A plot's field checked holds {odd.iloc[0]!r}. It must be true or false.")
    is_checked = ticks.isin(_YES).to_numpy()
    if not is_checked.any():
        raise InputError(
            "No plot is checked. Correct the arrays in each plot, tick its field checked, and save."
        )
    last = np.flatnonzero(is_checked)[-1]
    if len(skipped := np.flatnonzero(~is_checked[:last]) + 1):
        raise InputError(
            f"Plot {listed(skipped)} was skipped, but later plots are checked. That biases the estimate. "
            f"Check it as well as you can, or untick every plot after {skipped[0]}."
        )
    return Draw.of(frame.weights, int(is_checked.sum()), seed)


def _in_order(plots: GeoDataFrame) -> GeoDataFrame:
    return plots.sort_values("plot", key=to_numeric)


def _verified_seed(plots: GeoDataFrame, frame: SamplingFrame) -> int:
    """Return the seed that the plots were drawn with, and refuse plots that it does not give."""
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
    if deleted := set(range(1, len(plots) + 1)) - set(numbers):
        raise InputError(
            f"Plot {min(deleted)} was deleted, which would bias the estimate. Restore it. To stop early, "
            "leave the last plots unchecked instead."
        )
    drawn = frame.polygons(Draw.of(frame.weights, len(plots), int(seed)).plots)
    shapes = shapely.make_valid(frame.grid.to_pixels(_in_order(plots).geometry.to_numpy(), plots.crs))
    # The area between two outlines, over their length, is their mean distance.
    between = shapely.area(shapely.symmetric_difference(drawn, shapes[: len(drawn)]))
    distances_m = between / shapely.length(drawn) * frame.grid.pixel_m2**0.5
    is_in_place = distances_m < _MOVED_M / 2  # This is false for a plot that has lost its shape, too.
    if len(moved := np.flatnonzero(~is_in_place) + 1):
        raise InputError(
            f"Plot {listed(moved)} was moved or reshaped, which would bias the estimate. Undo that, or copy "
            f"the plot from a new sample with --seed {seed}. Correct only the layer arrays."
        )
    return int(seed)
