"""Each command: from its Hydra config to one library call, and printing the result.

Each imports its library function when it runs, so that no command loads what only another needs.
"""

import logging
import math
import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from pvlight.errors import IncompleteError
from pvlight.files import check_not_overwritten, check_writable, is_onnx
from pvlight.models.settings import ModelSettings
from pvlight.outlines.outliner import MIN_HOLE_M2
from pvlight.training.config import DataSettings, NetworkSettings, quoted, typed

log = logging.getLogger(__name__)


@dataclass
class ImagerySettings:
    image: Any
    gsd: float | None
    origin: list[float] | None
    source_crs: str | None
    bands: list[int] | None
    value_range: list[float] | None
    aoi: str | None

    def __post_init__(self) -> None:
        # Hydra reads a name like 2024 as a number.
        self.image = [str(one) for one in (self.image if isinstance(self.image, list) else [self.image])]


@dataclass
class ModuleSettings:
    size_m: list[float]
    wp: float


@dataclass(kw_only=True)
class LayerSettings:
    # A user's own config may be older than these keys.
    dsm: Any = None
    dsm_unit: str | None = None
    buildings: str | None = None
    building_field: str | None = None
    weather: str | None = None
    losses_percent: float | None = 14.0
    previous: str | None = None

    def layers(self) -> dict[str, Any]:
        """Return these settings by the names of the library's keyword arguments."""
        options = {one.name: getattr(self, one.name) for one in fields(LayerSettings)}
        # Hydra reads a name like 2024 as a number.
        paths = self.dsm if isinstance(self.dsm, list) else [self.dsm]
        return options | {"dsm": None if self.dsm is None else [str(one) for one in paths]}


@dataclass
class MeasuringSettings(LayerSettings):
    min_area_m2: float
    tilt_deg: float
    module: ModuleSettings
    crs: str | None
    formats: list[str]
    zones: str | None
    zone_field: str | None

    def keywords(self) -> dict[str, Any]:
        """Return all settings by the names of the library's keyword arguments."""
        options = asdict(self) | self.layers()
        module = options.pop("module")
        return options | {f"module_{key}": value for key, value in module.items()}


def print_closing_lines(written: Iterable[Path], following: Iterable[object]) -> None:
    """Print the paths that a command wrote, and the command that usually comes next, if there is one."""
    print("", "Wrote", *(f"  {path}" for path in written), sep="\n")
    if command := shlex.join(map(str, following)):
        print(f"Next\n  {command}")


def evaluate_command(data: DataSettings, checkpoint: Path) -> list[object]:
    """Return the command that evaluates ``checkpoint``, and reads the masks in the same way."""
    masks = {
        "mask_suffix": data.mask_suffix and quoted(data.mask_suffix),
        "positive_values": data.positive_values,
        "mask_threshold": data.mask_threshold,
    }
    overrides = [f"data.{key}={value}" for key, value in masks.items() if value is not None]
    return ["pvlight", "evaluate", data.root, checkpoint, checkpoint.parent / "evaluation", *overrides]


def run_train(cfg: DictConfig) -> float:
    """Run the command, and return the best value of the monitored figure, for Hydra's sweepers."""
    from pvlight.inference.model import export_advice
    from pvlight.training.train import TrainSettings, fit_and_calibrate

    if (result := fit_and_calibrate(cfg)) is None:
        return math.nan
    print(result.audit)
    data, best = typed(TrainSettings, cfg).data, result.written[0]
    if result.audit.summary["device"] == "cpu":
        print(f"\n{export_advice(best, data.root)}")
    print_closing_lines(result.written, evaluate_command(data, best))
    return result.score


@dataclass
class CalibrateSettings(NetworkSettings):
    checkpoint: str
    threshold: str | None
    data: DataSettings
    split: str
    model: ModelSettings | None = None


def run_calibrate(cfg: DictConfig) -> None:
    """``pvlight calibrate``: fit scalers and thresholds, and write a calibrated copy of the checkpoint."""
    from pvlight.audit.audit import calibrate, calibrated_name

    settings = typed(CalibrateSettings, cfg)
    options = asdict(settings)
    out, checkpoint, data = Path(options.pop("out")), options.pop("checkpoint"), options.pop("data")
    calibrated = out / calibrated_name(is_onnx(checkpoint))
    check_writable(out)
    check_not_overwritten(Path(checkpoint), [calibrated])
    audit = calibrate(data.pop("root"), checkpoint, architecture=options.pop("model"), **data, **options)
    written = audit.write(out)
    print(audit)
    if settings.threshold:
        log.info("--threshold does not become the default. Give it to evaluate and vectorize as well.")
    print_closing_lines(written, evaluate_command(settings.data, calibrated))


@dataclass
class EvaluateSettings(NetworkSettings):
    checkpoint: str
    threshold: str | None
    calibrate: bool | None
    data: DataSettings
    split: str


def run_evaluate(cfg: DictConfig) -> None:
    """``pvlight evaluate``: score a checkpoint and its record on labelled tiles. It fits nothing."""
    from pvlight.audit.audit import evaluate

    options = asdict(typed(EvaluateSettings, cfg))
    out, checkpoint, data = Path(options.pop("out")), options.pop("checkpoint"), options.pop("data")
    check_writable(out)
    audit = evaluate(data.pop("root"), checkpoint, **data, **options)
    written = audit.write(out)
    print(audit)
    print_closing_lines(
        written, ["pvlight", "vectorize", "IMAGE", out.parent / "map", "--checkpoint", checkpoint]
    )


@dataclass
class OptionalDataSettings(DataSettings):
    root: str | None  # type: ignore[assignment]


@dataclass
class ExportSettings:
    checkpoint: str
    out: str
    int8: bool
    data: OptionalDataSettings
    probabilities: bool
    tile_size: int | None
    method: str | None
    threshold: str | None
    trust_checkpoint: bool


def run_export(cfg: DictConfig) -> None:
    """``pvlight export``: write a calibrated model as one ONNX file."""
    from pvlight.exporting.export import export

    options = asdict(typed(ExportSettings, cfg))
    data = options.pop("data")
    exported = export(options.pop("checkpoint"), data=data.pop("root"), **data, **options)
    print(exported)
    path = exported.path
    following = [
        "pvlight",
        "vectorize",
        "IMAGE",
        path.parent / "map",
        "--checkpoint",
        path,
        "--tta",
        "adaptive",
    ]
    print_closing_lines([path], [] if options["probabilities"] else following)


@dataclass
class TileSettings(ImagerySettings):
    out: str
    labels: str | None
    tile_size: int | None
    group_size_m: float
    seed: int


def run_tile(cfg: DictConfig) -> None:
    """``pvlight tile``: cut a labelled data set from orthophotos and polygons."""
    from pvlight.mapping.tile import tile

    tiles = tile(**asdict(typed(TileSettings, cfg)))
    print(tiles)
    following = ["pvlight", "train", tiles.folder, tiles.folder.parent / "run", "experiment=cpu"]
    print_closing_lines([tiles.folder], following)


@dataclass
class VectorizeSettings(NetworkSettings, ImagerySettings, MeasuringSettings):
    checkpoint: str | None
    threshold: str | None
    calibrate: bool | None
    mask: bool
    outline: str
    probabilities: bool
    block_size: int
    workers: int | None
    scheduler: str | None
    dry_run: bool
    # A user's own config may be older than these keys.
    min_existence: float | None = None
    min_hole_m2: float = MIN_HOLE_M2
    positive_values: Any = None
    mask_threshold: float | None = None
    data: Any = None


def run_vectorize(cfg: DictConfig) -> None:
    """``pvlight vectorize``: map the PV arrays of any amount of imagery, with module counts and kWp."""
    from pvlight.mapping.vectorize import vectorize

    settings = typed(VectorizeSettings, cfg)
    options = settings.keywords()
    del options["data"]  # It only gives the mask's settings the names that they have in training.
    result = vectorize(model=options.pop("checkpoint"), **options)
    print(result)
    if settings.dry_run:
        return print("This was a dry run. Nothing was written.")
    written = [Path(settings.out, name) for name in result.summary["files"]]
    review = Path(settings.out).absolute().name + "-review"
    print_closing_lines(written, ["pvlight", "sample", settings.out, Path(settings.out).parent / review])
    if unreadable := result.summary["unreadable"]:
        names = ", ".join(unreadable[:10]) + (", …" if len(unreadable) > 10 else "")
        raise IncompleteError(
            f"The result is incomplete: {names} could not be read. Mend what the warnings name, and the same "
            "command maps what is missing."
        )


@dataclass
class MeasureSettings(MeasuringSettings):
    out: str
    polygons: str
    source_crs: str | None


def run_measure(cfg: DictConfig) -> None:
    """``pvlight measure``: the modules and the capacity of polygons that come from elsewhere."""
    from pvlight.inventory.map_files import array_file_names, check_out
    from pvlight.inventory.measure import measure

    options = typed(MeasureSettings, cfg).keywords()
    out, formats = options.pop("out"), options.pop("formats")
    array_file_names(formats)
    check_out(out, [options["polygons"].partition("|")[0], options["zones"], options["buildings"]])
    pv_map = measure(**options)
    written = pv_map.write(out, formats)
    print(pv_map)
    print_closing_lines(written, ["qgis", written[0]])


@dataclass
class SampleSettings:
    map: str
    out: str
    plots: int
    seed: int


def run_sample(cfg: DictConfig) -> None:
    """``pvlight sample``: draw the plots of a map that a person should check."""
    from pvlight.review.review import INSTRUCTIONS, draw_sample, review_path

    settings = typed(SampleSettings, cfg)
    path = review_path(settings.out)
    check_writable(path.parent)
    review = draw_sample(settings.map, settings.plots, settings.seed, extend=path if path.exists() else None)
    review.write(path)
    print(review, "", f"Open {path} in QGIS, over the imagery.", INSTRUCTIONS, sep="\n")
    checked = Path(settings.map).absolute().name + "-checked"
    print_closing_lines(
        [path], ["pvlight", "estimate", settings.map, path, Path(settings.map).parent / checked]
    )


@dataclass
class EstimateSettings(LayerSettings):
    map: str
    review: str
    out: str
    formats: list[str]


def run_estimate(cfg: DictConfig) -> None:
    """``pvlight estimate``: a map's true capacity, from its checked plots."""
    from pvlight.inventory.map_files import SUMMARY, array_file_names, check_out
    from pvlight.review.estimate import estimate

    settings = typed(EstimateSettings, cfg)
    array_file_names(settings.formats)
    check_out(settings.out, [Path(settings.map, SUMMARY), settings.review])
    pv_map = estimate(settings.map, settings.review, **settings.layers())
    written = pv_map.write(settings.out, settings.formats)
    print(pv_map)
    print_closing_lines(written, ["qgis", written[0]])
