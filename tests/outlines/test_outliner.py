import numpy as np
import pytest
import shapely
from scipy.ndimage import gaussian_filter, label
from scipy.special import expit
from shapely import affinity

from benchmarks.shapes import SHAPES, field_of, placed
from pvlight.outlines.outliner import Outliner
from pvlight.outlines.tracing import trace
from tests.helpers import box_mask, iou


def outlines(field, threshold=0.5):
    return [Outliner(threshold, style=style).outline(field).polygons for style in ("traced", "straight")]


def corners(polygon):
    return [len(ring.coords) - 1 for ring in shapely.get_rings(polygon)]


def test_the_trace_follows_the_level_between_pixels_and_reaches_the_images_edge():
    (found,) = trace(np.tile([1, 0.8, 0.4, 0], (3, 1)), 0.5)
    assert found.polygon.equals(shapely.box(0, 0, 2.25, 3))
    assert found.strength[0] == pytest.approx(0.9)


def test_pixels_that_touch_at_a_corner_are_two_arrays_that_do_not_touch():
    mask = box_mask((40, 40), (5, 20), (5, 20)) + box_mask((40, 40), (20, 35), (20, 35))
    for one, other in outlines(mask.astype(float)):
        assert one.intersection(other).area == 0
        assert (one.area, other.area) == pytest.approx((225, 225), rel=0.01)


def test_a_skylight_is_a_hole_and_an_array_inside_it_is_its_own():
    mask = box_mask() - box_mask(rows=(38, 62), columns=(40, 70)) + box_mask(rows=(45, 55), columns=(50, 60))
    outer, inner = outlines(mask.astype(float))[1]
    assert (corners(outer), corners(inner)) == ([4, 4], [4])
    assert (outer.area, inner.area) == pytest.approx((3200 - 720, 100))


@pytest.mark.parametrize("gsd", [0.1, 0.2])
@pytest.mark.parametrize("kind", ["rectangle", "L-shape", "skylight", "trapezoid"])
def test_straight_shapes_come_out_with_their_own_corners(kind, gsd):
    rng = np.random.default_rng(7)
    for _ in range(8):
        truth = placed(SHAPES[kind](rng), gsd, rng)
        (traced,), (outline,) = outlines(field_of(truth, rng))
        assert corners(outline) == corners(truth)
        assert iou(outline, truth) > iou(traced, truth) > 0.95


@pytest.mark.parametrize("gsd", [0.1, 0.2])
@pytest.mark.parametrize(("kind", "loss"), [("disc", 0.01), ("curved row", 0.02)])  # A row can be 9 px wide.
def test_curved_shapes_keep_their_form(kind, loss, gsd):
    rng = np.random.default_rng(7)
    for _ in range(8):
        truth = placed(SHAPES[kind](rng), gsd, rng)
        (traced,), (outline,) = outlines(field_of(truth, rng))
        assert iou(outline, truth) > iou(traced, truth) - loss


@pytest.mark.parametrize("angle", [0.4, 1, 2.5, 7, 26.6, 45, 61, 89])
def test_a_hard_mask_gives_four_right_angles_at_any_rotation(angle):
    truth = affinity.rotate(shapely.box(40.3, 110.2, 230.1, 150.7), angle)
    rows, columns = np.indices((270, 270)) + 0.5
    (outline,) = outlines(shapely.contains_xy(truth, columns, rows).astype(float))[1]
    assert corners(outline) == [4]
    assert outline.area == pytest.approx(shapely.oriented_envelope(outline).area)
    assert outline.hausdorff_distance(truth) < 0.5


def test_a_dent_is_kept_where_the_field_is_sharp_and_is_the_networks_wobble_where_it_is_soft():
    dented = affinity.rotate(shapely.box(20, 40, 110, 80) - shapely.box(55, 40, 75, 44), 20)
    rows, columns = np.indices((120, 130)) + 0.5
    depth = shapely.distance(dented.boundary, shapely.points(columns, rows))
    depth *= np.where(shapely.contains_xy(dented, columns, rows), 1, -1)
    (soft,), (sharp,) = (outlines(expit(slope * depth))[1] for slope in (0.5, 5))
    assert (corners(soft), corners(sharp)) == ([4], [8])
    assert soft.area == pytest.approx(dented.area, rel=0.011)


def test_a_long_stepped_field_keeps_every_step():
    truth = shapely.union_all(
        [shapely.box(10 + 12 * n, 10 + 9 * (n % 2), 22 + 12 * n, 50) for n in range(150)]
    )
    (outline,) = outlines(field_of(truth, np.random.default_rng(0)))[1]
    assert corners(outline) == corners(truth.simplify(0))


@pytest.mark.parametrize("blur", [0, 0.7, 2, 5])
@pytest.mark.parametrize("hard", [False, True])
def test_any_field_gives_valid_outlines_that_neither_overlap_nor_change_area(blur, hard):
    side = 40 + round(16 * blur)  # Without blur, even a small field holds hundreds of regions.
    noise = gaussian_filter(np.random.default_rng(3).normal(size=(side, side)), blur)
    field = (
        (noise > 0.2 * noise.std()) * 1.0 if hard else (0.45 + noise / noise.std() / 4).clip(0, 1).round(1)
    )
    traces, straight = outlines(field)
    assert len(traces) == label(field > 0.5)[1]
    for polygons in (traces, straight):
        assert shapely.is_valid(polygons).all()
        assert shapely.union_all(polygons).area == pytest.approx(shapely.area(polygons).sum(), abs=1e-6)
    assert (np.abs(shapely.area(straight) - shapely.area(traces)) <= 0.011 * shapely.area(traces) + 0.6).all()
    assert np.array_equal(shapely.get_num_interior_rings(straight), shapely.get_num_interior_rings(traces))
