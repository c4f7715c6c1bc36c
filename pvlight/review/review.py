"""A review: the plots and squares that a person checks, drawing them, their GeoPackage, and verifying them.

A review counts only if it is the sample that was drawn, because any other would bias the estimate. So each of
its plots names the map, the seed and the size of the sample, from which all can be drawn again.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import Series, concat, to_numeric

from pvlight import formats
from pvlight.errors import InputError, check_range, library_call, listed, warn
from pvlight.files import PathLike, check_path
from pvlight.folders import reading, result_folder
from pvlight.geo.exports import layer_names, read_layer, write_geopackage
from pvlight.geo.geopackage import lacks_its_log, recovered
from pvlight.geo.vectors import Polygons, read_features
from pvlight.inventory.arrays import EXISTENCE, repaired, without_overlaps
from pvlight.inventory.expected import cut_by
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.pvmap import PVMap, read_map
from pvlight.inventory.statistics import SQUARES_PER_PLOT
from pvlight.review.design import PLOT, SQUARE, Design

FILE = "review.gpkg"
INSTRUCTIONS = (
    "Check every plot and square. Inside each, make the layer arrays cover all PV and nothing else. Then "
    "tick its field checked."
)
MAX_PLOTS = 100_000
# Saving in another coordinate system moves a corner by far less, and dragging a plot by far more.
_MOVED_M = 0.05
_YES, _NO = ["true", "1", "1.0", "yes", "t", "y", "x"], ["false", "0", "0.0", "no", "f", "n", ""]
# An earlier release named only the map and the seed.
_SAMPLE_NAME = re.compile(r"(\w+)-(\d{1,10})(?:-(\d{1,6})-(\d{1,6}))?")
_ARRAYS = "the review's layer of arrays"


@dataclass(eq=False, repr=False)
class Review:
    """A random sample of a map's ground, for a person to correct. `draw_sample` returns one.

    Write it to correct it in QGIS, or change or replace its two GeoDataFrames in a script.

    Attributes:
        plots: All the ground to check, none of it twice. `kind` is `plot` for 20 m in which the map saw PV,
            and `square` for up to 100 m in which it saw none. `plot` is the order to check them in, the
            boolean `checked` says that this was done, and `sample` names the map, the seed and the size.
        arrays: The outlines of the PV in the plots. Only what lies inside a checked plot counts.

    Examples:
        >>> import pvlight
        >>> review = pvlight.draw_sample(pvlight.vectorize("ortho.tif", "best.ckpt"), plots=3)
        >>> review.plots["checked"] = True
        >>> review
        Review(3 plots, 2 squares, 5 checked, ... arrays)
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
        about = {"format": str(formats.REVIEW.number), "DESCRIPTION": INSTRUCTIONS}
        # An earlier file's journal would otherwise be applied to the new one.
        with result_folder(path.parent, "review", keep=True) as stage, recovered(path):
            layers = {"plots": (self.plots, "plots"), "arrays": (self.arrays, "arrays")}
            write_geopackage(stage / path.name, layers, about, "MultiPolygon")
        return path

    def __repr__(self) -> str:
        squares = int((self.plots["kind"] == SQUARE).sum()) if "kind" in self.plots else 0
        size = f"{len(self.plots) - squares:,} plots" + (f", {squares:,} squares" if squares else "")
        return f"Review({size}, {(self.plots['checked'] == 1).sum():,} checked, {len(self.arrays):,} arrays)"


class Sample(NamedTuple):
    """All that decides which ground a review holds. ``sizes`` is how much of each kind was asked for."""

    design: Design
    seed: int
    sizes: dict[str, int]

    @property
    def name(self) -> str:
        sizes = self.sizes.values() if SQUARE in self.sizes else []
        return "-".join(map(str, [self.design.name, self.seed, *sizes]))

    def count(self, kind: str) -> int:
        return min(self.sizes[kind], len(self.design.units[kind]))

    def polygons(self, kind: str) -> Polygons:
        drawn, _ = self.design.draw(kind, self.sizes[kind], self.seed)
        return self.design.polygons(kind, drawn)


@library_call()
def draw_sample(
    pv_map: PVMap | PathLike,
    plots: int = 100,
    seed: int = 0,
    *,
    squares: int | None = None,
    extend: Review | PathLike | None = None,
) -> Review:
    """Draw a random sample of all the ground that was searched, for a person to check.

    Plots of 20 m are drawn where the map saw PV, more often where it is in doubt. Squares of 100 m are drawn
    from the rest, to be scanned for missed arrays, more often near found arrays and buildings. The size is
    fixed here: `estimate` gives an estimate only once all of them are checked.

    Args:
        pv_map: A map that `vectorize` made, or its folder.
        plots: How many plots to draw. A map with fewer gives all of them.
        seed: The seed of the draw.
        squares: How many squares to draw. By default there are 4 for every 10 of `plots`.
        extend: An earlier review of this map, or its path. Its plots, corrections and seed are kept, and
            further ones are added until there are `plots` in all. A finished review must at least double.

    Examples:
        >>> import pvlight
        >>> review = pvlight.draw_sample(pvlight.vectorize("ortho.tif", "best.ckpt"), plots=2)
        >>> review.plots[["plot", "kind", "checked"]]
           plot    kind  checked
        0     1    plot    False
        1     2    plot    False
        2     3  square    False
    """
    check_range("--plots", plots, 1, MAX_PLOTS)
    check_range("--squares", squares, 1, MAX_PLOTS)
    check_range("--seed", seed, 0, 2**32 - 1)
    if plots % 1 or seed % 1 or (squares or 0) % 1:
        raise InputError("--plots, --squares and --seed must be whole numbers.")
    sizes = {PLOT: int(plots), SQUARE: int(squares or math.ceil(plots * SQUARES_PER_PLOT))}
    pv_map, frame = sampled_map(pv_map)
    if extend is None:
        return _review_of(Sample(_design_of(pv_map, frame), int(seed), sizes), pv_map, earlier=None)

    review = as_review(extend)
    earlier = verify(review, pv_map)
    if seed not in (0, earlier.seed):
        raise InputError(
            f"The review has the seed {earlier.seed}. Leave out --seed, or choose another folder."
        )
    sample = earlier._replace(sizes={kind: max(size, sizes[kind]) for kind, size in earlier.sizes.items()})
    is_finished = review.plots["checked"].all()
    if sizes == earlier.sizes and not is_finished:  # A killed run may have got this far.
        warn("The review already has this size, so nothing is added.")
        return review
    _check_extension(earlier, sample, is_finished)
    more = _review_of(sample, pv_map, earlier)
    all_plots = _appended(review.plots, more.plots).assign(sample=sample.name)
    return Review(all_plots, _appended(review.arrays, more.arrays))


def _design_of(pv_map: PVMap, frame: SamplingFrame) -> Design:
    if frame.has_pv is not None:
        return Design.of(frame, frame.has_pv)
    outlines = frame.grid.to_pixels(pv_map.arrays.geometry.to_numpy(), pv_map.arrays.crs)
    return Design.of(frame, frame.areas_in_cells(outlines) >= 0.5)  # That much covers a pixel's middle.


def _review_of(sample: Sample, pv_map: PVMap, earlier: Sample | None) -> Review:
    """Return a review of the ground that ``sample`` has beyond the ``earlier`` one."""
    kept = {kind: earlier.count(kind) if earlier else 0 for kind in sample.sizes}
    shapes = {kind: sample.polygons(kind)[count:] for kind, count in kept.items()}
    kinds = [kind for kind, polygons in shapes.items() for _ in polygons]
    numbers = np.arange(len(kinds)) + sum(kept.values()) + 1
    polygons = sample.design.frame.grid.project(np.concatenate(list(shapes.values())), pv_map.arrays.crs)
    fields = {"plot": numbers, "kind": kinds, "checked": False, "sample": sample.name}
    plots = GeoDataFrame(fields, geometry=polygons, crs=pv_map.arrays.crs)
    return Review(plots, _arrays_in(plots, pv_map.arrays))


def _check_extension(earlier: Sample, larger: Sample, is_finished: bool) -> None:
    """Refuse small steps after an estimate, since one could stop wherever the interval is narrow."""
    has = " and ".join(f"{earlier.count(kind):,} {kind}s" for kind in earlier.sizes if earlier.count(kind))
    if all(larger.count(kind) == earlier.count(kind) for kind in earlier.sizes):
        raise InputError(
            f"The review already has {has}. To draw more, if the map has more, give the new total as "
            "--plots. For a new sample, choose another folder."
        )
    doubled = earlier._replace(sizes={kind: 2 * size for kind, size in earlier.sizes.items()})
    too_few = [kind for kind in earlier.sizes if larger.count(kind) < doubled.count(kind)]
    if is_finished and too_few and SQUARE in earlier.sizes:
        flags = " ".join(f"--{kind}s {size}" for kind, size in doubled.sizes.items())
        raise InputError(
            f"The review's {has} are all checked. Adding a few at a time until the interval looks narrow "
            f"would bias the estimate, so the sample must at least double: give {flags}."
        )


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
    """Return the review, read from its file or folder if it is a path.

    Its field names are in lower case. Its plots are in their order, and have `kind` and a boolean `checked`.
    """
    if not isinstance(review, Review):
        check_path("The review", review, "a Review")
        review = _read(review_path(review))
    if not all(isinstance(one, GeoDataFrame) for one in (review.plots, review.arrays)):
        raise InputError("A review's plots and arrays must be GeoDataFrames.")
    plots = _in_lower_case(review.plots)
    if missing := [name for name in ("plot", "checked", "sample") if name not in plots]:
        raise InputError(
            f"The review's plots have no field {missing[0]}. Keep the fields that they came with."
        )
    plots = plots.assign(
        plot=to_numeric(plots["plot"], errors="coerce"),
        kind=plots.get("kind", PLOT),
        checked=ticks(plots["checked"]),
    )
    return Review(plots.sort_values("plot", ignore_index=True), _in_lower_case(review.arrays))


def ticks(values: Series) -> NDArray[np.bool_]:
    """Return which values of the field `checked` say yes, in whichever way a program saved them."""
    words = values.astype(str).str.strip().str.lower().where(values.notna(), "")
    if len(odd := words[~words.isin(_YES + _NO)]):
        raise InputError(f"A plot's field checked holds {odd.iloc[0]!r}. It must be true or false.")
    return words.isin(_YES).to_numpy()


def _read(path: Path) -> Review:
    with reading(path.parent), recovered(path):
        if not path.is_file():
            raise InputError(f"There is no review {path}. Draw one with `pvlight sample MAP OUT`.")
        if lacks_its_log(path):
            warn(missing_log(path))
        (plots, about), (arrays, _) = read_layer(path, "plots"), read_layer(path, "arrays")
        formats.REVIEW.migrate({"format": int(about.get("format", 1))})
        for name in layer_names(path):
            if name.lower() not in ("plots", "arrays"):
                _check_other_layer(name, read_layer(path, name.lower())[0], plots)
    return Review(plots, arrays)


def missing_log(path: Path) -> str:
    """Return what to tell of a review that `lacks_its_log`."""
    return (
        f"{path.name} may have been copied while it was open, without {path.name}-wal, which then holds its "
        "latest edits. If so, close the original in QGIS, and copy it again. If the file is whole, run the "
        "SQL `PRAGMA journal_mode=DELETE` on it, as with sqlite3."
    )


def _check_other_layer(name: str, layer: GeoDataFrame, plots: GeoDataFrame) -> None:
    """Refuse polygons in the plots that are not in the layer arrays, since they may be missed arrays."""
    if layer.crs and plots.crs:
        layer = layer.to_crs(plots.crs)
    shapes = layer.geometry.to_numpy()
    inside = shapes[np.unique(plots.sindex.query(shapes, "intersects")[0])]
    if shapely.area(inside).any():
        raise InputError(
            f"The review has a further layer, {name}, with {len(inside):,} polygon(s) in the plots. Only the "
            "layer arrays counts. Move those that are PV there, and then remove the layer from the file."
        )
    if len(inside):
        warn(f"The review's layer {name} does not count. Any PV that it marks must be outlined in arrays.")


def _in_lower_case(layer: GeoDataFrame) -> GeoDataFrame:
    return layer.rename(columns=lambda name: str(name).lower()).set_geometry(layer.geometry.name.lower())


def verify(review: Review, pv_map: PVMap) -> Sample:
    """Return the sample of a review from `as_review`, and refuse plots that are not as they were drawn."""
    plots, frame = review.plots, sampled_map(pv_map)[1]
    if plots.crs is None or plots.empty:
        raise InputError("The review has no plots, or they name no coordinate system. Draw a new sample.")
    if plots[["plot", "sample"]].isna().any(axis=None) or plots["plot"].duplicated().any():
        raise InputError(
            "A plot was added, copied or split, and only those that were drawn can count. Undo that. If it "
            "is the outline of an array, draw it in the layer arrays."
        )
    sample = _named_sample(plots, pv_map, frame)
    if deleted := set(range(1, sum(map(sample.count, sample.sizes)) + 1)) - set(plots["plot"]):
        raise InputError(
            f"Plot {listed(deleted)} was deleted, which would bias the estimate. Restore it: the size of a "
            "sample is fixed when it is drawn."
        )
    if plots["kind"].value_counts().to_dict() != {
        k: sample.count(k) for k in sample.sizes if sample.count(k)
    }:
        raise InputError("The plots' field kind was changed or removed, or a plot was added. Undo that.")
    drawn = _in_order(sample, plots)
    shapes = shapely.make_valid(frame.grid.to_pixels(plots.geometry.to_numpy(), plots.crs))
    # The area between two outlines, over their length, is their mean distance.
    between = shapely.area(shapely.symmetric_difference(drawn, shapes))
    distances_m = between / shapely.length(drawn) * frame.grid.pixel_m2**0.5
    is_in_place = distances_m < _MOVED_M / 2  # This is false for a plot that has lost its shape, too.
    if len(moved := np.flatnonzero(~is_in_place) + 1):
        raise InputError(
            f"Plot {listed(moved)} was moved or reshaped, which would bias the estimate. Undo that, or copy "
            f"the plot from a new sample of the same size with --seed {sample.seed}. Correct only the arrays."
        )
    return sample


def _named_sample(plots: GeoDataFrame, pv_map: PVMap, frame: SamplingFrame) -> Sample:
    names = plots["sample"].astype(str).unique()
    if len(names) == 1 and (parts := _SAMPLE_NAME.fullmatch(names[0])):
        map_name, seed, plot_count, square_count = parts.groups()
        if plot_count:
            sizes = {PLOT: int(plot_count), SQUARE: int(square_count)}
            sample = Sample(_design_of(pv_map, frame), int(seed), sizes)
        else:
            sample = Sample(Design.without_squares(frame), int(seed), {PLOT: len(plots)})
        if sample.design.name == map_name:
            return sample
    raise InputError(
        "The review was drawn from another map, or mixes several samples. Give the map that it was drawn "
        "from. A map that was made again with other settings needs a new sample."
    )


def _in_order(sample: Sample, plots: GeoDataFrame) -> Polygons:
    """Return the shape that was drawn for each of the review's plots, in the map's pixels."""
    shapes = np.empty(len(plots), object)
    for kind in sample.sizes:
        shapes[(plots["kind"] == kind).to_numpy()] = sample.polygons(kind)
    return shapes


def checked_ground(pv_map: PVMap, review: Review | PathLike) -> tuple[Polygons, Polygons]:
    """Return a review's checked plots and squares, and the PV in them, in the pixels of the map's grid."""
    review = as_review(review)
    return checked_shapes(review, verify(review, pv_map))


def checked_shapes(review: Review, sample: Sample) -> tuple[Polygons, Polygons]:
    """As `checked_ground`, for a review that is verified. The outlines are valid, and do not overlap."""
    ground, plots = sample.design.frame.ground, _in_order(sample, review.plots)
    checked = plots[review.plots["checked"].to_numpy()]
    if not len(checked):
        raise InputError(
            "No plot is checked. Correct the arrays in each plot, tick its field checked, and save."
        )
    if not (review.arrays.geometry.notna() & ~review.arrays.is_empty).any():
        return checked, np.array([], dtype=object)
    features = read_features(review.arrays, review.plots.crs, _ARRAYS)
    outlines = repaired(ground.grid.to_pixels(features.geometry.to_numpy(), features.crs), _ARRAYS)
    inside = np.unique(shapely.STRtree(plots).query(outlines, "dwithin", distance=1)[0])
    if outside := len(outlines) - len(inside):
        if not len(inside) and not shapely.intersects(ground.area, outlines).any():
            raise InputError("The review's arrays all lie outside the map. Check their coordinate system.")
        warn(f"{outside:,} of the review's arrays lie outside every plot, and do not count.")
    return checked, cut_by(checked, without_overlaps(outlines, _ARRAYS)).geometry.to_numpy()
