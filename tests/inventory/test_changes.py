import numpy as np
import pytest
from shapely import MultiPolygon, affinity

import pvlight
from pvlight import InputError, PvlightWarning
from tests.helpers import FLAT_400
from tests.review.town import area, frame, mapped

pytestmark = pytest.mark.filterwarnings("error::pvlight.PvlightWarning")


def compared(before, after, **fields):
    return pvlight.measure(
        frame(after), previous=pvlight.measure(frame(before, **fields), **FLAT_400), **FLAT_400
    )


@pytest.mark.parametrize("shift", [(0, 0), (1, 0), (0, -1), (-0.7, 0.7)])
def test_arrays_keep_their_ids_and_get_their_status_whatever_the_shift(shift):
    rows = [area(60, y, 70, y + 1.1) for y in np.arange(4) * 2]
    before = [
        area(0, 0, 6, 4),
        area(10, 0, 16, 4),
        area(20, 0, 26, 4),
        area(30, 0, 31.1, 1.7),
        area(40, 0, 48, 4),
        *rows,
    ]
    # The second is extended, the third is gone, and a new one lies right beside the first.
    after = [
        *rows[::-1],
        area(0, 4.3, 6, 5.5),
        area(0, 0, 6.1, 4),
        area(10, 0, 16, 6),
        before[3],
        area(40, 0, 44, 4),
    ]
    pv_map = compared(before, [affinity.translate(one, *shift) for one in after])
    assert pv_map.arrays["id"].tolist() == [9, 8, 7, 6, 10, 1, 2, 4, 5]
    assert pv_map.arrays["status"].tolist() == [
        *["unchanged"] * 4,
        "new",
        "unchanged",
        "extended",
        *["unchanged"] * 2,
    ]
    assert pv_map.arrays["added_m2"].tolist() == pytest.approx([0] * 4 + [7.2, 0, 12, 0, -16], abs=0.01)
    assert pv_map.gone["id"].tolist() == [3]
    assert pv_map.summary["change"]["added_kwp"] == pytest.approx(1.6 + 7.2 / 3, abs=0.01)


def test_an_array_that_is_outlined_in_two_parts_or_two_that_are_joined_are_no_change():
    whole, parts = [area(0, 0, 12, 4)], [area(0, 0, 7, 4), area(7.2, 0, 12, 4)]
    for before, after, ids in ((whole, parts, [1, 2]), (parts, whole, [1])):
        pv_map = compared(before, after)
        assert (pv_map.arrays["id"].tolist(), set(pv_map.arrays["status"]), len(pv_map.gone)) == (
            ids,
            {"unchanged"},
            0,
        )


def test_a_small_part_that_is_split_off_is_no_change_but_two_more_rows_are():
    whole, parts = [area(0, 0, 27, 4)], [area(0, 0, 25, 4), area(25.1, 0, 27, 4)]
    for pv_map in (compared(whole, parts), compared(parts, whole)):
        assert (set(pv_map.arrays["status"]), len(pv_map.gone)) == ({"unchanged"}, 0)
    ten, twelve = (
        [MultiPolygon([area(0, 2 * n, 20, 2 * n + 1.1) for n in range(rows)])] for rows in (10, 12)
    )
    assert compared(ten, twelve).arrays["added_m2"].tolist() == pytest.approx([44], abs=0.01)


def test_rows_on_one_roof_that_leans_keep_their_ids_however_long():
    others, rows = (
        [area(x, 0, x + 6, 4) for x in (30, 40, 50)],
        [area(0, 2 * n, 9, 2 * n + 1.1) for n in range(6)],
    )
    ids = 2**60 + np.arange(9)
    pv_map = compared(
        [*others, *rows], [*others, *(affinity.translate(one, 0, 1.05) for one in rows)], id=ids
    )
    assert pv_map.arrays["id"].tolist() == ids.tolist()
    assert pvlight.measure(frame(others, id=["4e21", "ab12", None])).arrays["id"].tolist() == [
        "4e21",
        "ab12",
        "1",
    ]


def test_the_edge_of_either_map_neither_extends_nor_shrinks_an_array(tmp_path):
    shapes, edge = [area(95, 5, 105, 9)], area(0, 0, 100, 100)
    for first, second in ((edge, None), (None, edge)):
        arrays = mapped(tmp_path, shapes, aoi=second, previous=mapped(tmp_path, shapes, aoi=first)).arrays
        assert arrays[["status", "added_m2"]].to_numpy().tolist() == [["unchanged", 0]]


def test_the_id_of_an_array_that_is_gone_is_never_used_again_and_text_ids_are_kept():
    one, two, three = (area(x, 0, x + 6, 4) for x in (0, 20, 40))
    third = pvlight.measure(frame([one, three], id=[5, 6]), previous=compared([one, two], [one]))
    assert third.arrays[["id", "id_given"]].to_numpy().tolist() == [[1, 5], [3, 6]]
    assert compared([one], [two, one], id=["PV-a"]).arrays["id"].tolist() == ["1", "PV-a"]


def test_an_array_is_gone_only_where_the_new_map_searched(tmp_path):
    kept, gone, in_gap, outside = (area(x, 5, x + 4, 9) for x in (5, 25, 50, 450))
    small = area(100, 5, 102, 7)
    aoi = area(0, 0, 400, 400) - area(48, 0, 56, 400)  # This leaves most of the plots that it crosses.
    before = pvlight.measure(frame([kept, gone, in_gap, outside, small]))
    pv_map = mapped(tmp_path, [kept, small], aoi=aoi, previous=before, min_area_m2=5)
    assert pv_map.gone["id"].tolist() == [2]
    assert pv_map.summary["change"]["previous_not_searched"] == 3


def test_arrays_beyond_the_earlier_map_warn_and_the_earlier_map_is_not_replaced(tmp_path):
    shapes = [area(5, 5, 9, 9), area(300, 5, 304, 9)]
    mapped(tmp_path, shapes, aoi=area(0, 0, 100, 100), out=tmp_path / "old")
    with pytest.warns(PvlightWarning, match="1 of the new arrays lie where"):
        pv_map = mapped(tmp_path, shapes, previous=tmp_path / "old")
    for mistake in (
        lambda: pv_map.write(tmp_path / "old"),
        lambda: mapped(tmp_path, shapes, previous=tmp_path / "old", out=tmp_path / "old"),
    ):
        with pytest.raises(InputError, match="replace the input"):
            mistake()


def houses(count=30, seed=0):
    """Arrays of various sizes, about 25 m apart."""
    rng = np.random.default_rng(seed)
    corners = np.transpose(np.divmod(np.arange(count), 6)) * 25 + rng.uniform(20, 30, (count, 2))
    return [area(*corner, *(corner + rng.uniform(3, 7, 2))) for corner in corners]


@pytest.mark.parametrize("shift", [(3, 0), (-6, 8)])
def test_the_shift_of_a_whole_map_is_taken_out(shift):
    before = houses()
    after = [affinity.translate(one, *shift) for one in (*before[:14], *before[15:], area(200, 50, 204, 54))]
    pv_map = compared(before, after)
    assert pv_map.arrays["id"].tolist() == [*range(1, 15), *range(16, 32)]
    assert pv_map.arrays["status"].tolist() == [*["unchanged"] * 29, "new"]
    assert pv_map.gone["id"].tolist() == [15]
    assert pv_map.summary["change"]["shift_m"] == pytest.approx(np.hypot(*shift), abs=0.01)


@pytest.mark.parametrize(("shift_m", "message"), [(37, "do not meet"), (5000, "lies elsewhere")])
def test_maps_that_do_not_meet_are_refused(shift_m, message):
    with pytest.raises(InputError, match=message):
        compared(houses(), [affinity.translate(one, shift_m) for one in houses()])


def test_maps_of_adjoining_ground_are_refused(tmp_path):
    west = mapped(tmp_path, houses(), aoi=area(0, 0, 65, 400))
    with pytest.raises(InputError, match="no ground in common"):
        mapped(tmp_path, houses(), aoi=area(65, 0, 400, 400), previous=west)


def test_nothing_is_gone_beyond_a_file_of_polygons():
    before = houses()
    for after, not_searched in ((before[:18], 12), ([before[0]], 29)):
        change = compared(before, after).summary["change"]
        assert (change["gone"]["arrays"], change["previous_not_searched"]) == (0, not_searched)
    villages = [affinity.translate(one, 1000 * village) for village in range(3) for one in before[:6]]
    assert compared(villages, villages[:6] + villages[12:]).gone.empty


def test_an_array_of_many_parts_is_the_same_as_those_parts():
    tables = [area(x * 10.5, y * 2.5, x * 10.5 + 10, y * 2.5 + 2) for x in range(10) for y in range(20)]
    moved = [affinity.translate(one, 0.7, 0.4) for one in tables]
    for before, after in (([MultiPolygon(tables)], moved), (tables, [MultiPolygon(moved)])):
        pv_map = compared(before, after)
        assert (set(pv_map.arrays["status"]), len(pv_map.gone)) == ({"unchanged"}, 0)


def test_arrays_that_the_earlier_map_filtered_out_are_not_new_in_silence(tmp_path):
    arrays = [area(10, 10, 18, 14), area(40, 10, 42, 12), area(70, 10, 72, 12)]
    earlier = pvlight.measure(frame(arrays[:2]), min_area_m2=10)
    change = pvlight.measure(frame(arrays[:2]), previous=earlier).summary["change"]
    assert (change["unchanged"]["arrays"], change["added_kwp"]) == (2, 0)
    earlier = mapped(tmp_path, arrays, min_area_m2=10)
    with pytest.warns(PvlightWarning, match="2 of the new arrays are under .* --min-area 10"):
        assert mapped(tmp_path, arrays, previous=earlier).summary["change"]["new_outside_previous"] == 2
    assert mapped(tmp_path, arrays, previous=earlier, min_area_m2=10).summary["change"]["new"]["arrays"] == 0


HOUSES = [area(x, y, x + 8, y + 4) for x in range(0, 240, 40) for y in range(0, 200, 40)]


@pytest.mark.parametrize("shifts", [[(0, 0), (0, 0), (0, 7)], [(9, 0), (0, 0), (-3, -6)]])
def test_the_shift_of_each_sheet_is_taken_out(shifts):
    after = [affinity.translate(one, *shifts[number // 10]) for number, one in enumerate(HOUSES)]
    with pytest.warns(PvlightWarning, match="as on a shifted sheet"):
        pv_map = compared(HOUSES, after[:22] + after[23:])
    assert (set(pv_map.arrays["status"]), pv_map.gone["id"].tolist()) == ({"unchanged"}, [23])


def test_arrays_that_went_and_came_among_others_that_stayed_are_no_shifted_sheet():
    after = [affinity.translate(one, 0, 7 * (number % 4 == 0)) for number, one in enumerate(HOUSES)]
    change = compared(HOUSES, after).summary["change"]
    assert (change["new"]["arrays"], change["unchanged"]["arrays"]) == (8, 22)
