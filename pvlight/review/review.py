"""The plots that a person checks, and their GeoPackage."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

from geopandas import GeoDataFrame

from pvlight import formats
from pvlight.errors import InputError, warn
from pvlight.files import PathLike, atomic_outputs, check_path
from pvlight.geo.geopackage import read_layer, write_geopackage

FILE = "review.gpkg"
INSTRUCTIONS = (
    "Go through the plots in the order of their numbers, and skip none. Inside each plot, make the layer "
    "arrays cover all PV and nothing else. Then tick the plot's field checked."
)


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
                kept = next(old for n in count(1) if not (old := path.with_suffix(f".{n}.gpkg")).exists())
                warn(f"{path} is written anew. The earlier file is kept whole, as {kept.name}.")
                path.rename(kept)
        return path

    def __repr__(self) -> str:
        checked = int((self.plots["checked"] == 1).sum())
        return f"Review({len(self.plots):,} plots, {checked:,} checked, {len(self.arrays):,} arrays)"


def review_path(place: PathLike) -> Path:
    return (
        Path(place) if Path(place).suffix.lower() == ".gpkg" or Path(place).is_file() else Path(place, FILE)
    )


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
    return Review(
        *(
            one.rename(columns=lambda name: str(name).lower()).set_geometry(one.geometry.name.lower())
            for one in (review.plots, review.arrays)
        )
    )
