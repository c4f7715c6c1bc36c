"""Weather files, and a direct run of pvlib to compare yields with."""

from pathlib import Path

import numpy as np
import pandas as pd
import pvlib

TMY3 = Path(pvlib.__file__).parent / "data" / "723170TYA.CSV"


def save_epw(path, times=None, comment="none", latitude=45):
    """A cloudless year at 8° E in the zone UTC+1. Its irradiance holds at ``times``, by default mid-hour."""
    starts = pd.date_range("2019-01-01", periods=8760, freq="h", tz="Etc/GMT-1")
    times = starts + pd.Timedelta(minutes=30) if times is None else times(starts)
    sky = pvlib.location.Location(latitude, 8, altitude=250).get_clearsky(times, linke_turbidity=3).round(1)
    rows = pd.DataFrame(np.zeros((8760, 35), int)).astype(object)
    rows[0], rows[1], rows[2], rows[3], rows[6], rows[21] = (
        2019,
        starts.month,
        starts.day,
        starts.hour + 1,
        15,
        2,
    )
    rows[[13, 14, 15]] = sky[["ghi", "dni", "dhi"]].to_numpy()
    head = [
        f"LOCATION,Città,-,ITA,test,0,{latitude},8,1,250",
        *"ABCDE",
        f"COMMENTS 2,{comment}",
        "DATA PERIODS,1",
    ]
    path.write_text("\n".join(head) + "\n" + rows.to_csv(header=False, index=False), encoding="latin-1")
    return sky.assign(temp_air=15, wind_speed=2)


def kw_per_kwp(weather, latitude, longitude, tilt, azimuth):
    """The hourly output before losses, by pvlib's own chain of models."""
    array = pvlib.pvsystem.Array(
        pvlib.pvsystem.FixedMount(tilt, azimuth),
        albedo=0.2,
        module_parameters={"pdc0": 1, "gamma_pdc": -0.0035},
        temperature_model_parameters={"u0": 25, "u1": 6.84},
    )
    chain = pvlib.modelchain.ModelChain(
        pvlib.pvsystem.PVSystem([array], inverter_parameters={"pdc0": 2}),
        pvlib.location.Location(latitude, longitude, altitude=250),
        transposition_model="perez",
        aoi_model="physical",
        spectral_model="no_loss",
    )
    return chain.run_model(weather[["ghi", "dni", "dhi", "temp_air", "wind_speed"]]).results.dc.fillna(0)
