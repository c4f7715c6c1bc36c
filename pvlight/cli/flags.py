"""The ``pvlight`` command. Every argument and flag is shorthand for a Hydra override."""

import argparse
import re
from argparse import BooleanOptionalAction
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from pvlight.cli.launch import launch
from pvlight.training.config import quoted


def _flag(key: str, help: str, metavar: str | None = None, type: Any = str, **options: Any) -> dict[str, Any]:
    """Return the keyword arguments of ``add_argument`` for a value that sets the config's ``key``."""
    return {"dest": key, "help": help, "metavar": metavar, "type": type, **options}


def _switch(key: str, help: str, action: Any = "store_true") -> dict[str, Any]:
    return {"dest": key, "help": help, "action": action, "default": None}


# argparse names these functions in its errors: "invalid numbers value".
def names(text: str) -> list[str]:
    return re.split(r"\s*,\s*|\s+", text.strip().lower())


def numbers(text: str) -> list[float]:
    return [float(word) for word in names(re.sub("[xX×]", " ", text))]


def integers(text: str) -> list[int]:
    return [int(word) for word in names(text)]


class _Once(argparse.Action):
    """Refuses a second file. If the last one won, as usual, part of the map would be dropped in silence."""

    def __call__(self, parser: Any, parsed: Any, value: Any, flag: str | None = None) -> None:
        if getattr(parsed, self.dest) is not None:
            parser.error(f"{flag} takes one file. Merge the polygons into one")
        setattr(parsed, self.dest, value)


def _file(key: str, help: str) -> dict[str, Any]:
    return _flag(key, help, "FILE", action=_Once)


def _mask_flags(prefix: str) -> dict[str, Any]:
    return {
        "--positive-values": _flag(
            f"{prefix}positive_values",
            "the mask values or colours that are PV, such as 211,0xff0000",
            "A,B",
            names,
        ),
        "--mask-threshold": _flag(f"{prefix}mask_threshold", "mask values above this are PV", "VALUE", float),
    }


# A name in upper case is a positional argument.
_DATA = {"DATA": _flag("data.root", "a folder of {train,val,test}/{images,masks}, or a manifest.jsonl")}
_DATA |= _mask_flags("data.")
_CHECKPOINT = {
    "CHECKPOINT": _flag(
        "checkpoint", "best.ckpt, model.onnx, or builtin for the built-in model", "CHECKPOINT"
    )
}
_OUT = {"OUT": _flag("out", "the folder for the results")}
_DEVICE = {
    "--device": _flag("device", "auto (default), cpu, cuda or mps; for ONNX, any execution provider"),
    "--precision": _flag("precision", "auto (default), 32, bf16 or 16"),
}
_NETWORK = _DEVICE | {
    "--tta": _flag("tta", "test-time augmentation: none, flips, rot4, d4, or adaptive (not for fitting)"),
    "--tile-size": _flag("tile_size", "the side of the network's input", "PIXELS", int),
    "--method": _flag("method", "temperature, platt or isotonic; train and calibrate default to auto"),
    "--trust-checkpoint": _switch("trust_checkpoint", "allow pickled objects, which can run code"),
}
_POINTS = "high-recall, balanced, max-iou (default), high-precision or clutter-rejection"
_THRESHOLD = {"--threshold": _flag("threshold", f"a probability, or {_POINTS}")}
_TILE_GSD = {"--gsd": _flag("data.gsd", "metres per pixel of tiles that do not state it", "METRES", float)}
_SPLIT = {"--split": _flag("split", "train, val or test")}
_RECORD = {"--calibrate": _switch("calibrate", "require the calibration, or skip it", BooleanOptionalAction)}
_TRAINING = {
    "--init": _flag("init", "fine-tune this checkpoint, or builtin for the built-in model", "CHECKPOINT"),
    "--resume": _switch("resume", "go on from OUT/last.ckpt"),
}
_IMAGE = {
    "IMAGE": _flag("image", "GeoTIFF, COG, JPEG 2000, VRT, PNG or JPEG files, folders or URLs", nargs="+"),
    "--gsd": _flag("gsd", "metres per pixel of an image that does not state it", "METRES", float),
    "--origin": _flag("origin", "the top left corner of an image without a position", "X,Y", numbers),
    "--source-crs": _flag("source_crs", "the image's coordinate system, such as EPSG:25833", "CRS"),
    "--bands": _flag("bands", "the bands of red, green and blue, counted from 1", "R,G,B", integers),
    "--value-range": _flag("value_range", "the values of black and white", "LOW,HIGH", numbers),
}
_TILING = {
    "--labels": _file("labels", "a vector file of the PV arrays' polygons"),
    "--aoi": _file("aoi", "a vector file of the area in which every array is labelled"),
    "--tile-size": _flag("tile_size", "a tile's side; by default about 50 m", "PIXELS", int),
}
_FINDING = {
    "--checkpoint": _flag(
        "checkpoint", "best.ckpt or model.onnx; by default builtin, the built-in model", "CHECKPOINT"
    ),
    "--mask": _switch("mask", "IMAGE is a mask or a probability raster, and no model runs"),
    **_mask_flags(""),
    "--layer": _flag(
        "layer", "IMAGE is the URL of a WMS or WMTS, and this is its layer; needs --aoi", "NAME"
    ),
    "--aoi": _file("aoi", "map only inside this vector file's polygons"),
    "--outline": _flag("outline", "straight (default) or traced"),
    "--min-hole": _flag("min_hole_m2", "fill holes under this many m²", "M2", float),
    "--min-existence": _flag("min_existence", "the lowest existence probability to keep", "P", float),
    "--probabilities": _switch("probabilities", "also write the probabilities as a GeoTIFF"),
}
_MEASURING = {
    "--min-area": _flag("min_area_m2", "the smallest array to keep, in m²", "M2", float),
    "--tilt": _flag("tilt_deg", "the modules' tilt from the horizontal", "DEGREES", float),
    "--module-size": _flag("module.size_m", "a module's sides in metres", "LENGTH,WIDTH", numbers),
    "--module-wp": _flag("module.wp", "a module's peak power in watts", "WP", float),
    "--crs": _flag("crs", "the output's coordinate system; EPSG:4326 gives RFC 7946", "CRS"),
    "--format": _flag("formats", "any of geojson (default), gpkg, dxf, csv", "A,B", names, action="extend"),
    "--zones": _file("zones", "total the arrays by this vector file's polygons"),
    "--zone-field": _flag("zone_field", "the field that names the zones", "NAME"),
    "--title": _flag("title", "the report's title", "TEXT"),
}
_LAYERS = {
    "--dsm": _flag(
        "dsm",
        "a surface model's file, folder or VRT, for each array's tilt and facing",
        "FILE",
        action="append",
    ),
    "--dsm-unit": _flag(
        "dsm_unit", "the unit of its heights, if it states none: m, dm, cm, mm or ft", "UNIT"
    ),
    "--dsm-crs": _flag("dsm_crs", "its coordinate system, if it names none, as XYZ text does", "CRS"),
    "--buildings": _file("buildings", "total the arrays by this vector file's footprints"),
    "--building-field": _flag("building_field", "the field that names the buildings", "NAME"),
    "--weather": _flag("weather", "an EPW or TMY3 file, for each array's kWh a year", "FILE"),
    "--losses": _flag("losses_percent", "the losses from the modules to the grid", "PERCENT", float),
    "--azimuth": _flag(
        "azimuth_deg", "the facing of arrays whose own is unknown; by default a mix", "DEGREES", float
    ),
    "--previous": _flag(
        "previous", "the folder of an earlier map, to keep its ids and see what changed", "MAP"
    ),
}
_REGISTER = {
    "--register": _file("register", "plants to hold the map against: points, polygons or a CSV file"),
    "--register-field": _flag("register_field", "the field that holds each plant's kWp", "NAME"),
    "--register-crs": _flag("register_crs", "its coordinate system, if it names none or a wrong one", "CRS"),
}
_EXPORTING = {
    "--int8": _switch("int8", "quantize for speed on a CPU, and calibrate anew; needs --data"),
    "--data": _DATA["DATA"] | {"metavar": "DATA"},
    "--probabilities": _switch("probabilities", "for other programs: output calibrated probabilities"),
    **_mask_flags("data."),
    **{name: _NETWORK[name] for name in ("--tile-size", "--trust-checkpoint")},
    "--method": _flag("method", "temperature, platt or isotonic"),
}
_POLYGONS = {
    "POLYGONS": _flag("polygons", "a vector file of the arrays' outlines, or the folder of a map"),
    "--source-crs": _flag("source_crs", "the coordinate system of a file that names none", "CRS"),
}
_MAP = {"MAP": _flag("map", "the folder of a map that vectorize wrote")}
_REVIEW = {"REVIEW": _flag("review", "the checked review.gpkg, or its folder")}
_IMAGERY = {
    "--imagery": _flag(
        "imagery",
        "the map's imagery, unless it is in the working folder or beside the map",
        "IMAGE",
        nargs="+",
    )
}
_SERVING = {
    "--port": _flag("port", "the page's port on 127.0.0.1", "N", int),
    "--no-browser": _switch("browser", "print the page's address, and do not open it", "store_false"),
}
_ADAPTING = {
    "--checkpoint": _flag("checkpoint", "the checkpoint that made the map, if it has moved", "CHECKPOINT"),
    **{name: _NETWORK[name] for name in ("--device", "--trust-checkpoint")},
}
_SAMPLING = {
    "--plots": _flag("plots", "how many plots of 20 m; a review in OUT is extended to this", "N", int),
    "--squares": _flag("squares", "how many squares of 100 m; by default 4 for every 10 plots", "N", int),
    "--seed": _flag("seed", "the seed of the draw", "N", int),
}
_SCALE = {
    "--dry-run": _switch("dry_run", "print the area, the tiles and the time, and write nothing"),
    "--workers": _flag("workers", "start a local Dask cluster", "N", int),
    "--scheduler": _flag("scheduler", "join a running Dask cluster", "ADDRESS"),
    "--block-size": _flag("block_size", "the side of what is mapped and saved at once", "PIXELS", int),
}
# An override is key=value, +key=value, ++key=value or ~key.
_OVERRIDE = re.compile(r"(\+{0,2}|~)(hydra/)?[A-Za-z_][\w.]*=|~[A-Za-z_][\w.]*$")

_COMMANDS = {
    "demo": ("train, calibrate and vectorize on synthetic roofs", _OUT | _DEVICE),
    "tile": ("cut a labelled data set from orthophotos and polygons", _IMAGE | _OUT | _TILING),
    "train": ("train a segmenter and calibrate it", _DATA | _OUT | _TRAINING | _TILE_GSD | _NETWORK),
    "calibrate": (
        "fit a temperature and thresholds on the val split, and write a calibrated copy of the checkpoint",
        _DATA | _CHECKPOINT | _OUT | _SPLIT | _TILE_GSD | _THRESHOLD | _NETWORK,
    ),
    "evaluate": (
        "score a checkpoint and its calibration on the test split; fits nothing",
        _DATA | _CHECKPOINT | _OUT | _SPLIT | _TILE_GSD | _RECORD | _THRESHOLD | _NETWORK,
    ),
    "export": (
        "write a calibrated model as one ONNX file, which maps faster and without torch",
        _CHECKPOINT | _OUT | _EXPORTING | _TILE_GSD | _THRESHOLD,
    ),
    "vectorize": (
        "turn orthophotos into PV arrays with module counts and kWp",
        _IMAGE
        | _OUT
        | _FINDING
        | _MEASURING
        | _LAYERS
        | _REGISTER
        | _SCALE
        | _RECORD
        | _THRESHOLD
        | _NETWORK,
    ),
    "measure": (
        "give polygons their module counts and kWp, or a stored map other assumptions and inputs",
        _POLYGONS | _OUT | _MEASURING | _LAYERS | _REGISTER,
    ),
    "check": (
        "check a sample of a map in the browser, for its true capacity",
        _MAP | _OUT | _IMAGERY | _SERVING,
    ),
    "adapt": (
        "turn the checked plots of a map into a better model",
        _MAP | _REVIEW | _OUT | _IMAGERY | _ADAPTING,
    ),
    "sample": ("draw a sample of a map, to check in QGIS or a script", _MAP | _OUT | _SAMPLING),
    "estimate": (
        "estimate a map's true capacity from its checked plots",
        _MAP | _REVIEW | _OUT | {"--format": _MEASURING["--format"]} | _LAYERS,
    ),
}


_DESCRIPTION = "Calibrated maps of rooftop PV arrays. To map an orthophoto: pvlight vectorize ortho.tif map"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Before Python 3.14, argparse takes the value in "--origin -122.3,37.8" for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _parser() -> _Parser:
    parser = _Parser(prog="pvlight", description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"pvlight {version('pvlight')}")
    commands = parser.add_subparsers(dest="job", required=True, metavar="COMMAND")
    epilog = "Hydra overrides may follow, as key=value. Add `--cfg job` to list the keys and their defaults."
    for job, (purpose, arguments) in _COMMANDS.items():
        command = commands.add_parser(job, help=purpose, description=purpose, epilog=epilog)
        for name, options in arguments.items():
            if name.startswith("-"):
                command.add_argument(name, **options)
            else:
                positional: dict[str, Any] = options | {"metavar": name}
                command.add_argument(**positional)
        command.add_argument("--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
        command.add_argument("--config-dir", metavar="DIR", help="a folder of your own config groups")
        command.add_argument("--multirun", "-m", action="store_true", help="run each combination of key=a,b")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Turn the words of the command line into Hydra's, and run the command."""
    parser = _parser()
    parsed, overrides = parser.parse_known_args(argv)
    arguments = _COMMANDS[parsed.job][1]
    if "IMAGE" in arguments:
        parsed.image, parsed.out, overrides = _sorted_out([*parsed.image, parsed.out], overrides)
    for override in overrides:
        if override.startswith("-") or not ("=" in override or override.startswith("~")):
            parser.prog += f" {parsed.job}"
            parser.error(f"{override} is neither a flag of this command nor a key=value override")
    given = {options["dest"]: getattr(parsed, options["dest"]) for options in arguments.values()}
    from_flags = [f"{key}={_override_value(value)}" for key, value in given.items() if value is not None]
    launch(parsed.job, [*_hydra_flags(parsed), *from_flags, *overrides])


def _sorted_out(positional: list[str], unknown: list[str]) -> tuple[list[str], str, list[str]]:
    """Return the images, the output folder and the rest.

    IMAGE takes any number of words, so argparse takes an override for OUT, or stops at a flag.
    """
    words = [*positional, *unknown]
    overrides: list[str] = []
    while len(words) > 2 and _OVERRIDE.match(words[-1]):
        overrides.insert(0, words.pop())
    unknown_flags = [word for word in words if word in unknown and word.startswith("-")]
    return words[:-1], words[-1], overrides + unknown_flags


def _hydra_flags(parsed: argparse.Namespace) -> list[str]:
    flags = []
    if parsed.cfg:
        flags += ["--cfg", parsed.cfg]
    if parsed.multirun:
        flags.append("--multirun")
    if parsed.config_dir:
        flags.append(f"--config-dir={parsed.config_dir}")
    return flags


def _override_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_override_value, value))}]"
    return quoted(value) if isinstance(value, str) else str(value)
