"""Plain values, tables and shapes in one file of data."""

import io
import json
from zipfile import ZipFile

import numpy as np
import pandas
import pytest
import shapely
from geopandas import GeoDataFrame
from pandas.testing import assert_frame_equal

from pvlight import InputError
from pvlight.inventory.survey_file import load_values, same_values, save_values

TABLE = GeoDataFrame(
    {
        "text": pandas.Series(["007", None, "Süd\n"], dtype="string"),
        "whole": pandas.array([2**60 + 1, None, 3], "Int64"),
        "share": [0.1 + 0.2, np.nan, np.inf],
        "flag": [True, False, True],
        "lists": [[1, 2], None, {"a": [3]}],
        "time": pandas.date_range("2020-01-01", periods=3, freq="h", tz="Etc/GMT-1"),
    },
    geometry=[shapely.box(0.1, 0, 1, 1), None, shapely.Polygon()],
).set_axis([5, 5, 2])


@pytest.mark.parametrize("rows", [3, 0])
def test_values_come_back_as_they_were(tmp_path, rows):
    values = {"table": TABLE[:rows], "nest": {"numbers": [None, 1.5, "a"]}, "shape": shapely.Point(1, 2)}
    save_values(tmp_path / "a.zip", values | {"grid": np.eye(2, dtype="uint8")})
    back = load_values(tmp_path / "a.zip")
    assert_frame_equal(back["table"], TABLE[:rows], check_exact=True)
    assert (back["nest"], back["shape"], back["grid"].tolist()) == (*[*values.values()][1:], [[1, 0], [0, 1]])
    assert same_values(back["table"], TABLE[:rows])
    assert not same_values(back["table"], TABLE.assign(share=0.3))


@pytest.mark.parametrize(("number", "refusal"), [(1, "allow_pickle"), (99, "Upgrade pvlight")])
def test_pickles_and_later_formats_are_refused(tmp_path, number, refusal):
    np.save(pickled := io.BytesIO(), np.array([{}]), allow_pickle=True)
    with ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("index.json", json.dumps({"format": number, "values": {"numbers": 0}}))
        archive.writestr("0.npy", pickled.getvalue())
    with pytest.raises((InputError, ValueError), match=refusal):
        load_values(tmp_path / "a.zip")
