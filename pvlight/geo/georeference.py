"""Where a raster lies, and which coordinate system its results take.

A ``Georeference`` ties a grid of pixels to the Earth. Shapes are kept in its pixel coordinates, and are
converted to a map's coordinates only to be written.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from pyproj import CRS, Geod
from pyproj.exceptions import CRSError
from rasterio import Affine

from pvlight.errors import InputError, warn
from pvlight.geo.ground import (
    MAX_GSD,
    MIN_GSD,
    PixelSize,
    check_gsd,
    datum_cautions,
    ground_steps,
    mean_gsd,
    pixel_size_of,
    same_gsd,
    transformer,
)
from pvlight.geo.raster import Raster
from pvlight.geo.windows import Shape, Window, shape_of

DEFAULT_CRS = "EPSG:25832"
_TRUE_AREA_TOLERANCE = 0.005
# Areas in EPSG:25832 are this far off some 1,100 km from its meridian, where nobody uses it.
_IMPLAUSIBLE_AREA_ERROR = 0.03


@dataclass(frozen=True)
class Georeference:
    """A raster's grid. ``transform`` maps pixels to ``crs``; unless ``placed``, only its scale is real."""

    transform: Affine
    crs: CRS
    shape: Shape
    placed: bool = True

    @property
    def centre_xy(self) -> tuple[float, float]:
        return self.shape[1] / 2, self.shape[0] / 2

    @property
    def centre_degrees(self) -> tuple[float, float]:
        """The longitude and the latitude of the grid's centre."""
        x, y = self.transform * self.centre_xy
        return transformer(self.crs, "EPSG:4326").transform(x, y)

    @property
    def pixel_size(self) -> PixelSize:
        if self.placed:
            return pixel_size_of(self.transform, self.crs, self.shape)
        return -self.transform.e, self.transform.a

    @cached_property
    def pixel_m2(self) -> float:
        return abs(float(np.linalg.det(self.upright_step())))

    def resampled(self, shape: Shape) -> Self:
        """Return the grid that covers the same ground with ``shape`` pixels."""
        scale = Affine.scale(self.shape[1] / shape[1], self.shape[0] / shape[0])
        return replace(self, transform=self.transform * scale, shape=shape)

    def cropped(self, window: Window) -> Self:
        """Return the grid of a ``window``, which may reach beyond this one."""
        shift = Affine.translation(window[1].start, window[0].start)
        return replace(self, transform=self.transform * shift, shape=shape_of(window))

    def ground_steps(self, pixel_xy: ArrayLike) -> NDArray[np.float64]:
        """Return the (N, 2, 2) matrices from a pixel step at N points to metres east and north."""
        if self.placed:
            return ground_steps(self.transform, self.crs, pixel_xy)
        return np.tile(self._map_step, (np.size(pixel_xy) // 2, 1, 1))

    def upright_step(self) -> NDArray[np.float64]:
        """Return the ground step at the centre, turned so that the map's north is up."""
        step = self.ground_steps(self.centre_xy)[0]
        east, north = step @ np.linalg.solve(self._map_step, [0, 1])
        return np.array([[north, -east], [east, north]]) / np.hypot(east, north) @ step

    def project(self, polygons: NDArray[np.object_], crs: CRS) -> NDArray[np.object_]:
        """Convert polygons from pixel coordinates to ``crs``."""
        to_crs = transformer(self.crs, crs).transform
        return shapely.transform(polygons, lambda x, y: to_crs(*(self.transform * (x, y))), interleaved=False)

    def datum_cautions(self, crs: CRS, what: str, cure: str) -> list[str]:
        """Return a message if positions on this grid are uncertain in ``crs``, as ``datum_cautions`` does."""
        if not self.placed:
            return []
        return datum_cautions(self.crs, crs, self.transform * self.centre_xy, what, cure)

    def distance_m(self, longitude: float, latitude: float) -> float:
        """Return how far a place is from the grid's centre."""
        _, _, metres = Geod(ellps="WGS84").inv(*self.centre_degrees, longitude, latitude)
        return metres

    def to_pixels(self, shapes: NDArray[np.object_], crs: CRS) -> NDArray[np.object_]:
        """Convert shapes from ``crs`` to pixel coordinates."""
        to_grid = transformer(crs, self.crs).transform
        with np.errstate(invalid="ignore"):  # What has no place in the grid's system is infinite.
            return shapely.transform(shapes, lambda x, y: ~self.transform * to_grid(x, y), interleaved=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "transform": self.transform[:6],
            "crs": self.crs.to_wkt(),
            "shape": self.shape,
            "placed": self.placed,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(Affine(*stored["transform"]), CRS(stored["crs"]), tuple(stored["shape"]), stored["placed"])

    def area_error(self) -> float:
        """Return how far an area in the map's units is from true square metres, as a fraction."""
        return float(abs(abs(self.transform.determinant / np.linalg.det(self.upright_step())) - 1))

    @property
    def _map_step(self) -> NDArray[np.float64]:
        return np.array([[self.transform.a, self.transform.b], [self.transform.d, self.transform.e]])


def locate(
    raster: Raster, gsd: float | None, origin: Sequence[float] | None, source_crs: str | None
) -> Georeference:
    """Combine what the file says with what the user says, and refuse a contradiction."""
    check_gsd(gsd)
    if not origin:
        check_rectified(raster)
    if raster.transform and origin:
        raise InputError(f"{raster.path} has a position of its own. Leave out --origin.")
    if raster.transform:
        georeference = Georeference(raster.transform, _source_crs(raster, source_crs), raster.shape)
    elif gsd is None:
        raise InputError(
            f"{raster.path} states no ground resolution. Give it in metres per pixel, such as --gsd 0.10."
        )
    elif origin:
        georeference = placed_at(origin, gsd, _source_crs(raster, source_crs), raster.shape)
    elif source_crs:
        raise InputError(f"{raster.path} has no position, so --source-crs needs --origin X,Y as well.")
    else:
        warn(
            f"{raster.path} has no position. Sizes are right, but the results are written as {DEFAULT_CRS} "
            "with the image's lower left corner at (0, 0). --origin X,Y or a world file places them."
        )
        transform = Affine(gsd, 0, 0, 0, -gsd, raster.shape[0] * gsd)
        return Georeference(transform, CRS(DEFAULT_CRS), raster.shape, placed=False)
    _check_plausible(georeference, raster, gsd, assumed=not (raster.crs or source_crs))
    return georeference


def placed_at(origin: Sequence[float], gsd: float, crs: CRS, shape: Shape) -> Georeference:
    """Return a north-up grid whose top left corner is ``origin``."""
    if len(origin) != 2:
        raise InputError(f"--origin must be two numbers, such as 690000,5336000, not {origin}.")
    x, y = origin
    georeference = Georeference(Affine(gsd, 0, x, 0, -gsd, y), crs, shape)
    if crs.is_projected and not georeference.area_error() > _TRUE_AREA_TOLERANCE:
        return georeference
    # In feet, degrees or Web Mercator, a metre on the ground is not one unit of the map.
    unit = 1e-6 if crs.is_geographic else 1.0
    down, across = pixel_size_of(Affine(unit, 0, x, 0, -unit, y), crs, (0, 0))
    return Georeference(Affine(unit * gsd / across, 0, x, 0, -unit * gsd / down, y), crs, shape)


def grid_over(bounds: Sequence[float], crs: CRS) -> Georeference:
    """Return a north-up grid of 10 cm that covers ``bounds``, for polygons that come without a raster."""
    left, bottom, right, top = bounds
    corner = placed_at((left, top), 0.1, crs, (1, 1))
    columns, rows = np.ceil(~corner.transform * (right, bottom)).clip(min=1).astype(int).tolist()
    return replace(corner, shape=(rows, columns))


def output_crs(georeference: Georeference, requested: str | None) -> CRS:
    """Return the ``requested`` system, or else a system with true areas at the raster."""
    if requested:
        code = parse_crs(str(requested), "--crs").to_epsg()
        if code is None:
            raise InputError(f"--crs needs an EPSG code, such as EPSG:4326, and {requested!r} has none.")
        if not georeference.placed and code != georeference.crs.to_epsg():
            raise InputError("The image has no position to convert. Give --origin X,Y, or leave out --crs.")
        return CRS.from_epsg(code)
    return metric_crs(georeference, georeference.crs)


def metric_crs(georeference: Georeference, preferred: CRS, true_lengths: bool = False) -> CRS:
    """Return ``preferred`` if it has an EPSG code and true areas at the raster, else the local UTM zone."""
    if not georeference.placed:
        return georeference.crs
    x, y = georeference.centre_xy
    pixel_corners = shapely.points([(x, y), (x + 1, y), (x, y + 1)])
    start, *ends = shapely.get_coordinates(georeference.project(pixel_corners, preferred))
    ground_to_map = (ends - start).T @ np.linalg.inv(georeference.upright_step())
    length_scales = np.linalg.svd(np.nan_to_num(ground_to_map), compute_uv=False)
    scales = [length_scales.prod()]
    if true_lengths:
        scales.extend(length_scales)
    code = preferred.to_epsg()
    if code and all(abs(scale - 1) <= _TRUE_AREA_TOLERANCE for scale in scales):
        return CRS.from_epsg(code)
    longitude, latitude = georeference.centre_degrees
    first_zone = 32601 if latitude >= 0 else 32701
    return CRS.from_epsg(first_zone + int((longitude + 180) // 6) % 60)


def parse_crs(text: str, name: str) -> CRS:
    """Return the 2D map system that ``text`` names. ``name`` is what a refusal calls it."""
    try:
        crs = CRS.from_user_input(text).to_2d()
    except CRSError:
        crs = None
    if crs is None or not (crs.is_projected or crs.is_geographic):
        raise InputError(
            f"{name} is not a map coordinate system: {str(text)[:60]!r}. Give a code such as EPSG:25833."
        )
    return _identified(crs)


def check_rectified(raster: Raster) -> None:
    """Refuse a raster that is placed by control points in place of a transform."""
    if raster.has_control_points:
        raise InputError(
            f"{raster.path} is placed by ground control points or a sensor model (RPC), which pvlight does "
            f'not apply. Warp it to a map grid first: gdalwarp "{raster.path}" warped.tif'
        )


@lru_cache
def _identified(crs: CRS) -> CRS:
    """Return the EPSG system that differs from ``crs`` only in the order of its axes, or else ``crs``.

    ESRI's ``.prj`` files state no axes, so PROJ does not recognize a system whose northing comes first.
    """
    if crs.is_projected and not crs.to_epsg() and (code := crs.to_epsg(min_confidence=50)):
        known = CRS.from_epsg(code)
        if crs.equals(known.to_wkt("WKT1_ESRI"), ignore_axis_order=True):
            return known
    return crs


def _source_crs(raster: Raster, source_crs: str | None) -> CRS:
    if source_crs:
        crs = parse_crs(source_crs, "--source-crs")
        if raster.crs and not crs.equals(raster.crs, ignore_axis_order=True):
            warn(f"--source-crs {source_crs} replaces the coordinate system that {raster.path} names.")
        return crs
    if raster.crs:
        return parse_crs(raster.crs, f"--source-crs is needed, as what {raster.path} names")
    return CRS(DEFAULT_CRS)


def _check_plausible(georeference: Georeference, raster: Raster, gsd: float | None, assumed: bool) -> None:
    """Refuse a position or a resolution that cannot be right, and warn of an ``assumed`` system."""
    measured = mean_gsd(georeference.pixel_size)
    is_off_the_earth = not measured > 0  # Such a size is NaN.
    if is_off_the_earth or (
        assumed and (measured < MIN_GSD or georeference.area_error() > _IMPLAUSIBLE_AREA_ERROR)
    ):
        raise InputError(
            f"The coordinates of {raster.path} do not fit {georeference.crs.name}. "
            "Name their coordinate system with --source-crs."
        )
    if gsd and not same_gsd(gsd, measured):
        raise InputError(
            f"--gsd is {gsd:g} m, but by its georeference {raster.path} has {measured:.3g} m per pixel "
            "on the ground. Leave out --gsd, or correct the file."
        )
    if not MIN_GSD <= measured <= MAX_GSD:
        raise InputError(
            f"By its georeference {raster.path} has {measured:.3g} m per pixel, outside {MIN_GSD:g} to "
            f"{MAX_GSD:g} m. Use finer imagery, or name the right coordinate system with --source-crs."
        )
    if assumed:
        warn(
            f"{raster.path} names no coordinate system and is taken as {DEFAULT_CRS}. "
            "--source-crs sets another, such as EPSG:4326 for degrees."
        )
