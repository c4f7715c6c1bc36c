import numpy as np
import pytest
import shapely
from rasterio import Affine
from shapely import affinity, box

from pvlight.review.proposal import propose
from tests.helpers import iou
from tests.review.hamlet import photo

L_SHAPE = box(10, 10, 22, 14) | box(10, 10, 15, 21)


@pytest.mark.parametrize(
    ("array", "pixel_size", "corners"),
    [
        (affinity.rotate(box(9, 10, 19, 14), 33), (0.1, 0.1), 4),
        (affinity.rotate(box(9, 10, 19, 14), -12), (0.2, 0.13), 4),
        (affinity.rotate(L_SHAPE, 10), (0.15, 0.15), 6),
    ],
)
def test_a_click_gives_the_array_with_straight_sides_and_not_its_neighbour(array, pixel_size, corners):
    height, width = pixel_size
    rgb = photo(
        array | box(24, 8, 28, 20), (round(30 / height), round(30 / width)), Affine.scale(width, height)
    )
    outlines, best = propose(rgb, pixel_size, 13.3, 12.2)
    assert iou(outlines[best], array) > 0.9
    assert len(outlines[best].exterior.coords) == corners + 1
    assert (np.diff(shapely.area(outlines)) > 0).all()


def test_where_nothing_stands_out_one_module_is_proposed():
    outlines, best = propose(np.full((3, 400, 400), 90, np.uint8), (0.15, 0.15), 30, 30)
    assert outlines[best].area == pytest.approx(1.7)
    assert outlines[best].contains(shapely.Point(30, 30))
