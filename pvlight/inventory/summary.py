"""A map's summary: its fields, as `summary.json` holds them, and the one function that fills them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from pandas import DataFrame

from pvlight import formats
from pvlight.errors import issued_warnings
from pvlight.inventory.arrays import Assumptions

OUTSIDE_THE_INTERVAL = "The interval does not cover errors in the assumed tilt and module power."


class Capacity(NamedTuple):
    """An estimate of the true capacity in kWp, and its 90% interval or the reason why it has none."""

    expected: float | None
    interval: list[float] | None
    no_interval_because: str | None


UNCHECKED = Capacity(None, None, "no sample of the map has been checked")


class SampleFigures(TypedDict):
    plots: int
    seed: int
    mapped_kwp: float
    precision: float | None
    recall: float | None
    more_plots_to_halve: int | None


class Check(NamedTuple):
    """What a checked sample says. ``zones`` has an entry for each zone, and a last for what lies in none."""

    total: Capacity
    zones: list[Capacity]
    sample: SampleFigures


class Prediction(TypedDict):
    """Where the probabilities came from. The fields that are not required need a network."""

    threshold: float | None
    tta: str | None
    method: str | None
    temperature: float | None
    checkpoint_sha256: str | None
    builtin_model: str | None
    no_existence_because: str | None
    record_tta: NotRequired[str | None]
    tile_size: NotRequired[int]
    model_gsd: NotRequired[float | None]
    synthetic_model: NotRequired[bool]
    precision: NotRequired[str]
    tiles: NotRequired[int]
    refined_share: NotRequired[float | None]


class Provenance(Prediction):
    """How the outlines came about."""

    imagery: NotRequired[dict[str, Any] | None]
    complete: bool
    unreadable: list[str]
    aoi: str | None
    gsd: float | None
    outline: str | None
    min_existence: float | None


class Findings(TypedDict, total=False):
    """What the further inputs say. Each field is there only if its input was given."""

    layers: dict[str, Any]
    assumed_tilt_share: float | None
    assumed_tilt_arrays: dict[str, int]
    kwh_per_year: float
    peak_kw: float
    weather: dict[str, Any]
    buildings: int
    kwp_on_buildings: float
    kwp_off_buildings: float
    change: dict[str, Any]


class Summary(Provenance, Findings):
    """The totals of a map and how they came about. Writing it adds the fields that are not required."""

    format: int
    arrays: int
    area_m2: float
    modules: int
    kwp: float
    kwp_expected: float | None
    kwp_interval: list[float] | None
    interval_method: Literal["sample", "calibration"] | None  # Only earlier releases wrote "calibration".
    headline: Literal["kwp", "kwp_expected"]
    no_interval_because: str | None
    sample: SampleFigures | None
    assumptions: dict[str, float]
    note: str
    crs: str
    placed: bool
    warnings: list[str]
    dxf_crs: NotRequired[str]
    files: NotRequired[list[str]]
    file_warnings: NotRequired[list[str]]


def summarize(
    arrays: DataFrame,
    assumptions: Assumptions,
    crs: str,
    is_placed: bool,
    provenance: Provenance,
    findings: Findings,
    check: Check | None,
) -> Summary:
    """Return the summary of a map, with every warning that the running library call has issued."""
    total = check.total if check else UNCHECKED
    return {
        "format": formats.MAP_SUMMARY.number,
        "arrays": len(arrays),
        "area_m2": round(float(arrays["area_m2"].sum()), 3),
        "modules": int(arrays["modules"].sum()),
        "kwp": round(float(arrays["kwp"].sum()), 6),
        "kwp_expected": total.expected,
        "kwp_interval": total.interval,
        "interval_method": "sample" if total.interval else None,
        "headline": "kwp_expected" if total.interval else "kwp",
        "no_interval_because": total.no_interval_because,
        "sample": check.sample if check else None,
        "assumptions": {name: float(value) for name, value in asdict(assumptions).items()},
        "note": OUTSIDE_THE_INTERVAL,
        "warnings": issued_warnings(),
        "crs": crs,
        "placed": is_placed,
        **provenance,
        **findings,
    }


def without_network(because: str, threshold: float | None = None) -> Prediction:
    return Prediction(
        threshold=threshold,
        tta=None,
        method=None,
        temperature=None,
        checkpoint_sha256=None,
        builtin_model=None,
        no_existence_because=because,
    )


def provenance_of(summary: Summary) -> Provenance:
    return cast(
        Provenance, {name: one for name, one in summary.items() if name in Provenance.__annotations__}
    )


def read_summary(stored: Mapping[str, Any]) -> Summary:
    """Return a stored summary with the values that it has, and with the fields that were added since."""
    summary = formats.MAP_SUMMARY.migrate(stored)
    summary.setdefault("interval_method", "calibration" if summary["kwp_interval"] else None)
    summary.setdefault("headline", "kwp")
    summary.setdefault("sample", None)
    summary.setdefault("builtin_model", None)
    return cast(Summary, summary)
