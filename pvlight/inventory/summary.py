"""A map's summary: its fields, as `summary.json` holds them, and the one function that fills them."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import date
from itertools import chain
from typing import Any, Literal, NotRequired, TypedDict, cast

from pandas import DataFrame

from pvlight import formats
from pvlight.errors import issued_warnings, public_text
from pvlight.files import name_of
from pvlight.inventory.arrays import Assumptions

OUTSIDE_THE_INTERVAL = "The interval does not cover errors in the assumed tilt and module power."


class SampleFigures(TypedDict):
    plots: int
    squares: NotRequired[int]
    seed: int
    mapped_kwp: float
    precision: float | None
    recall: float | None
    more_plots_to_halve: int | None
    more_squares_to_halve: NotRequired[int]


class Estimates(TypedDict):
    """The totals as a checked sample corrects them. The yield's and the peak's need weather."""

    kwp_expected: float | None
    kwp_interval: list[float] | None
    interval_method: Literal["sample", "calibration"] | None  # Only earlier releases wrote "calibration".
    headline: Literal["kwp", "kwp_expected"]
    no_interval_because: str | None
    sample: SampleFigures | None
    area_m2_expected: float | None
    modules_expected: int | None
    poor_map: bool | None
    kwh_expected: NotRequired[float | None]
    peak_kw_expected: NotRequired[float | None]


UNCHECKED = Estimates(
    kwp_expected=None,
    kwp_interval=None,
    interval_method=None,
    headline="kwp",
    no_interval_because="no sample of the map has been checked",
    sample=None,
    area_m2_expected=None,
    modules_expected=None,
    poor_map=None,
)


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
    """How the outlines came about. The ``model`` and the ``polygons`` are the names of those inputs."""

    title: NotRequired[str | None]
    model: NotRequired[str | None]
    polygons: NotRequired[str | None]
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
    register: dict[str, Any]


class Summary(Estimates, Provenance, Findings):
    """The totals of a map and how they came about. Writing it adds the fields that are not required."""

    format: int
    arrays: int
    area_m2: float
    modules: int
    kwp: float
    assumptions: dict[str, float]
    note: str
    date: NotRequired[str]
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
    estimates: Estimates,
) -> Summary:
    """Return the summary of a map, with every warning that the running library call has issued."""
    return {
        "format": formats.MAP_SUMMARY.number,
        "arrays": len(arrays),
        "area_m2": round(float(arrays["area_m2"].sum()), 3),
        "modules": int(arrays["modules"].sum()),
        "kwp": round(float(arrays["kwp"].sum()), 6),
        **estimates,
        "assumptions": {name: float(value) for name, value in asdict(assumptions).items()},
        "note": OUTSIDE_THE_INTERVAL,
        "date": date.today().isoformat(),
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
    for name, value in UNCHECKED.items():
        summary.setdefault(name, value)
    for name in ("builtin_model", "title", "model", "polygons", "imagery"):
        summary.setdefault(name, None)
    return cast(Summary, summary)


def layer_paths(summary: Summary) -> dict[str, list[str]]:
    """Return the files of each further input. Earlier releases stored whole paths and URLs."""
    layers = summary.get("layers", {})
    single = {name: [layers[name]] for name in ("buildings", "weather", "previous") if layers.get(name)}
    return single | ({"dsm": layers["dsm"]} if layers.get("dsm") else {})


def without_paths(summary: Summary) -> Summary:
    """Return the summary of an earlier release with the names of its inputs, in place of their paths."""
    files = layer_paths(summary)
    public = summary.copy()
    for name, paths in files.items():
        names = [name_of(path) for path in paths]
        public["layers"] = public["layers"] | {name: names if name == "dsm" else names[0]}
    public["unreadable"] = [name_of(path) for path in summary["unreadable"]]
    public["aoi"] = summary["aoi"] and summary["aoi"].partition("?")[0]  # It was the last part of a URL.
    messages = summary["warnings"]
    for path in chain(summary["unreadable"], *files.values()):
        messages = [message.replace(path, name_of(path)) for message in messages]
    public["warnings"] = [public_text(message) for message in messages]
    return public
