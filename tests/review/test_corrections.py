"""Saving changes into a review.gpkg that other programs use too."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import geopandas
import pytest
import shapely
from shapely import box

import pvlight
from pvlight.errors import InputError
from pvlight.review.corrections import Change, Corrections
from pvlight.review.review import as_review
from tests.review.hamlet import FALSE, RIGHT, in_cells, is_same, stored, write_hamlet
from tests.review.town import WEST, area, frame

NOTHING = shapely.Polygon()
MAPPED = shapely.union_all(in_cells(RIGHT, FALSE))


@pytest.fixture(scope="module")
def pv_map(tmp_path_factory):
    return write_hamlet(tmp_path_factory.mktemp("hamlet"))


@pytest.fixture
def path(pv_map, tmp_path):
    return pvlight.draw_sample(pv_map).write(tmp_path)


@pytest.fixture
def west(path):
    """The number of the plot in the hamlet's top left corner."""
    plots = as_review(path).plots
    return int(plots["plot"][(plots["kind"] == "plot") & (plots.bounds["minx"] < WEST + 1)].item())


@pytest.fixture
def change(pv_map, path, west):
    """Saves a change to that plot. Shapes are in metres from that corner."""

    def save(before=NOTHING, after=NOTHING, checked=None, path=path):
        Corrections(path, pv_map.grid).apply(Change(west, (0, 0, 20, 20), before, after, checked))

    return save


@pytest.mark.parametrize(
    ("crs", "kind"),
    [(25832, "MultiPolygon"), (4326, "Polygon"), ("+proj=laea +lat_0=48 +lon_0=11 +datum=WGS84", "Unknown")],
)
def test_a_layer_that_a_gis_saved_anew_keeps_its_edits_fields_and_system(path, change, crs, kind):
    across_the_edge = area(17, 10, 23, 14)
    arrays = frame([RIGHT, FALSE, across_the_edge, None], **{'My "note"': ["a", "b", "c", "d"]}).to_crs(crs)
    options = {
        "geometry_type": kind,
        "promote_to_multi": kind == "MultiPolygon",
        "GEOMETRY_NAME": "the shape",
    }
    arrays.to_file(path, layer="arrays", **options)

    change(box(2, 2, 8, 6) | box(12, 2, 16, 5), box(2, 2, 9, 6) | box(2, 10, 5, 12))
    change(box(17, 10, 20, 14), NOTHING)
    assert is_same(
        stored(path)[1], area(2, 2, 9, 6), area(2, 10, 5, 12), area(20, 10, 23, 14), within_m2=0.05
    )
    saved = geopandas.read_file(path, layer="arrays")
    assert saved['My "note"'].fillna("new").tolist() == ["a", "c", "d", "new"]
    assert saved.crs == arrays.crs
    # A GIS finds features by the spatial index.
    assert len(geopandas.read_file(path, layer="arrays", bbox=frame([area(3, 10.5, 4, 11)]))) == 1


def test_a_change_counts_once_inside_its_plot_and_its_reverse_restores_the_file(path, change):
    before, after = box(12, 2, 16, 5), box(6, 3, 30, 4)
    for _ in range(2):
        change(before, after)
        assert is_same(stored(path)[1], MAPPED - FALSE, area(6, 3, 20, 4), within_m2=0.05)
    change(box(2, 2, 8, 6) | after, box(2, 2, 8, 6) | before)
    assert is_same(stored(path)[1], MAPPED, within_m2=0.05)
    assert as_review(path).arrays.count_coordinates().tolist() == [5] * 4


def test_undoing_a_removal_or_a_merge_restores_the_fields_which_another_outline_does_not_get(
    pv_map, path, west
):
    frame([RIGHT, FALSE], note=["a", "b"], count=[1, 2]).to_file(path, layer="arrays")
    corrections, both = Corrections(path, pv_map.grid), box(2, 2, 8, 6) | box(12, 2, 16, 5)

    def fields_after(*states):
        for before, after in pairwise(states):
            corrections.apply(Change(west, (0, 0, 20, 20), before, after, None))
        return (
            as_review(path).arrays[["note", "count"]].fillna({"note": "new", "count": 0}).to_numpy().tolist()
        )

    assert fields_after(both, NOTHING, both) == [["a", 1], ["b", 2]]
    assert fields_after(both, both | box(7, 3, 13, 4), both) == [["a", 1], ["b", 2]]
    assert fields_after(both, NOTHING, box(2, 2, 8, 7)) == [["new", 0]]


def test_servers_that_write_at_once_lose_nothing(path, change):
    strips = [box(left, 10, left + 1.5, 12) for left in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda strip: change(after=strip), strips))
    assert is_same(stored(path)[1], MAPPED, area(0, 10, 12.5, 12), within_m2=0.05)


def test_a_change_that_fails_halfway_leaves_no_tick(path, change):
    with closing(sqlite3.connect(path)) as database:
        database.execute(
            "CREATE TRIGGER full BEFORE INSERT ON arrays BEGIN SELECT RAISE(FAIL, 'disk full'); END"
        )
    with pytest.raises(InputError, match="disk full"):
        change(box(12, 2, 16, 5), box(2, 10, 5, 12), checked=True)
    ticks, arrays = stored(path)
    assert not any(ticks)
    assert is_same(arrays, MAPPED)


def test_the_edits_of_a_gis_that_has_the_file_open_or_has_crashed_are_kept(
    path, change, west, tmp_path_factory
):
    crashed = tmp_path_factory.mktemp("crashed") / path.name
    with closing(sqlite3.connect(path, isolation_level=None)) as gis:
        gis.execute("PRAGMA journal_mode = WAL")
        gis.execute("DELETE FROM arrays WHERE plot != ?", [west])
        for suffix in ("", "-wal"):
            shutil.copy(f"{path}{suffix}", f"{crashed}{suffix}")
        change(box(12, 2, 16, 5))
        assert gis.execute("SELECT count(*) FROM arrays").fetchall() == [(1,)]
    change(box(12, 2, 16, 5), path=crashed)
    assert is_same(stored(crashed)[1], RIGHT)
