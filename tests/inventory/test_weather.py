"""Each fault is put into a real, cloudy year, whose yields a direct run of pvlib gives."""

import numpy as np
import pandas as pd
import pvlib
import pytest

from pvlight import InputError, PvlightWarning
from pvlight.inventory.energy import yearly_output
from pvlight.inventory.weather import Weather
from tests.inventory.weather_files import TMY3, kw_per_kwp

pytestmark = pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
YEAR = pvlib.iotools.read_tmy3(TMY3, coerce_year=2019)[0].shift(-30, freq="min")
AZIMUTHS = [90, 180, 270]
GHI, DNI, DHI, TEMPERATURE, WIND = 13, 14, 15, 6, 21
NOON = 24 * 170 + 12


@pytest.fixture(scope="module")
def truth():
    return [kw_per_kwp(YEAR, 36.1, -79.95, 35, azimuth).sum() for azimuth in AZIMUTHS]


def table():
    """The year as the rows of an EPW file."""
    rows = pd.DataFrame(np.zeros((8760, 35), int))
    rows[[GHI, DNI, DHI, TEMPERATURE, WIND]] = YEAR[
        ["ghi", "dni", "dhi", "temp_air", "wind_speed"]
    ].to_numpy()
    rows[0], rows[1], rows[2], rows[3] = 2019, YEAR.index.month, YEAR.index.day, YEAR.index.hour + 1
    return rows


def epw(folder, rows, place="36.1,-79.95,-5,273", city="Greensboro"):
    head = f"LOCATION,{city},NC,USA,TMY3,723170,{place}" + "\nCOMMENTS" * 7 + "\n"
    (folder / "year.epw").write_text(head + rows.to_csv(header=False, index=False))
    return folder / "year.epw"


def yields(path):
    faces = pd.DataFrame({"array": range(3), "tilt_deg": 35.0, "azimuth_deg": AZIMUTHS, "kwp": 1.0})
    return yearly_output(Weather.read(path), faces, np.zeros(3, int), 1, 0).kwh


@pytest.mark.parametrize(
    ("zone", "words"), [(-4.5, "30 minutes later"), (-5.25, "15 minutes earlier"), (5, "600 minutes later")]
)
def test_irradiance_at_other_times_than_stated_gives_the_true_yields(tmp_path, truth, zone, words):
    with pytest.warns(PvlightWarning, match=words):
        found = yields(epw(tmp_path, table(), f"36.1,-79.95,{zone},273"))
    assert found == pytest.approx(truth, rel=0.003)


@pytest.mark.parametrize(
    ("hours", "shift", "words"),
    [(slice(None), 5, "300 minutes earlier"), (slice(24 * 68, 24 * 306), 1, "summer time")],
)
def test_rows_in_utc_or_in_summer_time_give_the_true_yields(tmp_path, truth, hours, shift, words):
    rows = table()
    rows.iloc[hours, 6:] = np.roll(rows.iloc[hours, 6:], shift, axis=0)
    with pytest.warns(PvlightWarning) as caught:
        assert yields(epw(tmp_path, rows)) == pytest.approx(truth, rel=0.003)
    assert words in str([one.message for one in caught])


def test_direct_light_that_was_computed_at_the_wrong_times_does_not_vouch_for_them(tmp_path, truth):
    rows = table()
    sun = pvlib.solarposition.get_solarposition(YEAR.index - pd.Timedelta(minutes=30), 36.1, -79.95)
    rows[DNI] = (
        pvlib.irradiance.dni(YEAR["ghi"], YEAR["dhi"], sun["zenith"].set_axis(YEAR.index))
        .fillna(0)
        .clip(0, 1300)
        .to_numpy()
    )
    with pytest.warns(PvlightWarning) as caught:
        assert yields(epw(tmp_path, rows, "36.1,-79.95,-4.5,273")) == pytest.approx(truth, rel=0.01)
    assert "minutes later" in str([one.message for one in caught])


@pytest.mark.parametrize(("column", "lag"), [(DNI, 1), (GHI, 1), (DHI, -0.5)])
def test_a_column_that_lags_the_others_is_put_in_step(tmp_path, truth, column, lag):
    rows = table()
    rows[column] = np.interp(rows.index - lag, rows.index, rows[column])
    with pytest.warns(PvlightWarning) as caught:
        assert yields(epw(tmp_path, rows)) == pytest.approx(truth, rel=0.01)
    assert "disagree in their times" in str([one.message for one in caught])


@pytest.mark.parametrize(
    ("row", "column", "value"),
    [(NOON - 7, DNI, 1900), (2, WIND, 999), (NOON, GHI, "n/a"), (NOON + 11, DHI, 900)],
)
def test_one_odd_value_is_filled_with_a_note(tmp_path, truth, row, column, value):
    rows = table().astype(object)
    rows.loc[row, column] = value
    with pytest.warns(PvlightWarning, match=f"1 hour.*first in hour {row % 24 + 1} of"):
        assert yields(epw(tmp_path, rows)) == pytest.approx(truth, rel=0.002)


def test_missing_and_repeated_rows_do_not_shift_the_others(tmp_path, truth):
    rows = pd.concat([table().drop(range(NOON, NOON + 3)), table()[-2:]])
    with pytest.warns(PvlightWarning, match="3 hour.*hour 13 of 20 June"):
        assert yields(epw(tmp_path, rows)) == pytest.approx(truth, rel=0.002)


def test_a_quoted_comma_short_rows_and_a_misspelt_unit_are_read(tmp_path, truth):
    assert yields(epw(tmp_path, table().iloc[:, :22], city='"Greensboro, NC"')) == pytest.approx(
        truth, rel=0.002
    )
    text = TMY3.read_text().replace("DNI (W/m^2)", "DNI (W/m^2))").replace("GREENSBORO", "A, B")
    (tmp_path / "year.csv").write_text(text)
    assert yields(tmp_path / "year.csv") == pytest.approx(truth, rel=0.002)
    (tmp_path / "year.csv").write_text(text.replace("Wspd (", "Wind ("))
    with pytest.raises(InputError, match="no column `Wspd"):
        yields(tmp_path / "year.csv")


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("136.1,-79.95,-5,273", "latitude '136.1'"),
        ("36.1,-79.95,-5,99999", "altitude '99999'"),
        ("36.1,west,-5,273", "longitude 'west'"),
        ("USA,36.1,-79.95,-5,273", "comma may need quotes"),
        ("-36.1,-79.95,-5,273", "more light than the sun can give at the latitude -36.1"),
    ],
)
@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_an_impossible_place_is_refused_by_name(tmp_path, place, words):
    with pytest.raises(InputError, match=words):
        yields(epw(tmp_path, table(), place))


def test_long_gaps_and_other_files_are_refused_with_their_cause(tmp_path):
    gap, kilowatts = table(), table()
    gap.loc[NOON : NOON + 47, TEMPERATURE] = 99.9
    kilowatts[[GHI, DNI, DHI]] /= 1000
    for rows, words in [
        (gap, "no air temperature .* 48 hour.*hour 13 of 20 June"),
        (kilowatts, "in W/m²"),
        (table()[:5000], "5,000 dated rows"),
        (table().iloc[:, :20], "no wind speed"),
    ]:
        with pytest.raises(InputError, match=words):
            yields(epw(tmp_path, rows))
    (tmp_path / "year.epw").write_text("<html>")
    with pytest.raises(InputError, match="cannot be read as an EPW"):
        yields(tmp_path / "year.epw")


def test_darkness_by_day_is_a_gap(tmp_path, truth):
    rows = table()
    for day in range(150, 190, 4):
        rows.loc[24 * day + 9 : 24 * day + 14, [GHI, DNI, DHI]] = 0
    with pytest.warns(PvlightWarning, match="60 hour"):
        assert yields(epw(tmp_path, rows)) == pytest.approx(truth, rel=0.005)
    rows.loc[24 * 200 : 24 * 240, [GHI, DNI, DHI]] = 0
    with pytest.raises(InputError, match="0 by day counts as a gap"):
        yields(epw(tmp_path, rows))


@pytest.mark.parametrize("factor", [0.317, 0.36], ids=["Btu", "J/cm²"])
def test_irradiance_in_a_larger_unit_is_refused(tmp_path, factor):
    rows = table()
    rows[[GHI, DNI, DHI]] *= factor
    with pytest.raises(InputError, match="far less than a clear sky"):
        yields(epw(tmp_path, rows))


def test_a_year_as_pvgis_publishes_it_needs_no_warning(real_data):
    path = real_data / "weather/piedmont.epw"
    published = pvlib.iotools.read_epw(path)[0]["ghi"].sum()
    assert Weather.read(path).hours["ghi"].sum() == pytest.approx(published, rel=1e-3)
