"""The ``pvlight`` command. Every argument and flag is shorthand for a Hydra override."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from pvlight.jobs.launch import launch
from pvlight.jobs.overrides import quoted


def _argument(key: str, help: str, **options: Any) -> dict[str, Any]:
    """Keyword arguments of ``add_argument`` for something that sets the config's ``key``."""
    return {"dest": key, "help": help, "default": None, **options}


# argparse names these functions in its errors: "invalid numbers value".
def names(text: str) -> list[str]:
    return re.split(r"\s*,\s*|\s+", text.strip().lower())


def numbers(text: str) -> list[float]:
    return [float(word) for word in names(re.sub("[xX×]", " ", text))]


def integers(text: str) -> list[int]:
    return [int(word) for word in names(text)]


class _Once(argparse.Action):
    """For a file: the usual rule, that the last one wins, would drop a part of the map in silence."""

    def __call__(self, parser: Any, parsed: Any, value: Any, flag: str | None = None) -> None:
        if getattr(parsed, self.dest) is not None:
            parser.error(f"{flag} takes one file. Merge the polygons into one")
        setattr(parsed, self.dest, value)


def _override_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_override_value, value))}]"
    return quoted(value) if isinstance(value, str) else str(value)


# By name: upper case for a positional argument, dashes for a flag.
_DATA = {
    "DATA": _argument(
        "data.root", "folder of {train,val,test}/{images,masks} or of {images,masks}, or a manifest.jsonl"
    )
}
_CHECKPOINT = {"CHECKPOINT": _argument("checkpoint", "a checkpoint, such as best.ckpt")}
_OUT = {"OUT": _argument("out", "folder for the results")}
_DEVICE = {
    "--device": _argument("device", "auto (default), cpu, cuda or mps"),
    "--precision": _argument("precision", "auto (default), 32, bf16 or 16"),
}
_NETWORK = _DEVICE | {
    "--tta": _argument(
        "tta",
        "test-time augmentation: none, flips, rot4, d4 or, where nothing is fitted, adaptive",
        metavar="MODE",
    ),
    "--tile-size": _argument("tile_size", "side of the network's input", metavar="PIXELS", type=int),
    "--method": _argument("method", "temperature, platt or isotonic; train and calibrate also take auto"),
    "--trust-checkpoint": _argument(
        "trust_checkpoint", "open a checkpoint with pickled objects, which can run code", action="store_true"
    ),
}
_THRESHOLD = {
    "--threshold": _argument(
        "threshold",
        "a number, or high-recall, balanced, max-iou (default), high-precision or clutter-rejection",
    )
}
_TILE_GSD = {
    "--gsd": _argument(
        "data.gsd", "metres per pixel of tiles that do not state it", metavar="METRES", type=float
    )
}
_SPLIT = {"--split": _argument("split", "train, val or test")}
_RECORD = {
    "--calibrate": _argument(
        "calibrate",
        "insist on the checkpoint's calibration, or go without",
        action=argparse.BooleanOptionalAction,
    )
}
_TRAINING = {
    "--init": _argument("init", "fine-tune the weights of this checkpoint", metavar="CHECKPOINT"),
    "--resume": _argument("resume", "go on from OUT/last.ckpt", action="store_true"),
}
_IMAGE = {
    "IMAGE": _argument(
        "image", "GeoTIFF, COG, JPEG 2000, VRT, PNG or JPEG files, or folders of them", nargs="+"
    ),
    "--checkpoint": _CHECKPOINT["CHECKPOINT"],
    "--mask": _argument(
        "mask", "IMAGE is a mask or probability raster; needs no checkpoint", action="store_true"
    ),
    "--gsd": _argument(
        "gsd", "metres per pixel of an image that does not state it", metavar="METRES", type=float
    ),
    "--origin": _argument(
        "origin", "top left corner of an image without a position", metavar="X,Y", type=numbers
    ),
    "--source-crs": _argument(
        "source_crs", "the image's coordinate system, such as EPSG:25833", metavar="CRS"
    ),
    "--bands": _argument("bands", "the bands of red, green and blue, from 1", metavar="R,G,B", type=integers),
    "--value-range": _argument(
        "value_range", "the values of black and white", metavar="LOW,HIGH", type=numbers
    ),
    "--aoi": _argument("aoi", "map only inside this vector file's polygons", metavar="FILE", action=_Once),
}
_TILING = {name: _IMAGE[name] for name in _IMAGE if name not in ("--checkpoint", "--mask")} | {
    "--labels": _argument("labels", "a vector file of the PV arrays' polygons", metavar="FILE", action=_Once),
    "--aoi": _argument(
        "aoi", "a vector file of the area in which every array is labelled", metavar="FILE", action=_Once
    ),
    "--tile-size": _argument("tile_size", "a tile's side; by default about 50 m", metavar="PIXELS", type=int),
}
_ARRAYS = {
    "--outline": _argument("outline", "straight (default) or traced"),
    "--min-area": _argument("min_area_m2", "smallest array to keep, in m²", metavar="M2", type=float),
    "--min-existence": _argument(
        "min_existence", "keep only arrays with at least this existence probability", metavar="P", type=float
    ),
    "--tilt": _argument("tilt_deg", "the modules' tilt from the horizontal", metavar="DEGREES", type=float),
    "--module-size": _argument(
        "module.size_m", "a module's sides in metres", metavar="LENGTH,WIDTH", type=numbers
    ),
    "--module-wp": _argument("module.wp", "a module's peak power in watts", metavar="WP", type=float),
    "--crs": _argument("crs", "the output's coordinate system; EPSG:4326 gives RFC 7946", metavar="CRS"),
    "--format": _argument(
        "formats", "any of geojson (default), gpkg, dxf and csv", metavar="A,B", type=names, action="extend"
    ),
    "--probabilities": _argument("probabilities", "also write them as a COG", action="store_true"),
    "--zones": _argument(
        "zones", "total the arrays by this vector file's polygons", metavar="FILE", action=_Once
    ),
    "--zone-field": _argument("zone_field", "its field that names the zones", metavar="NAME"),
}
_SCALE = {
    "--dry-run": _argument(
        "dry_run", "print the area, the tiles and the time; write nothing", action="store_true"
    ),
    "--workers": _argument("workers", "start a local Dask cluster", metavar="N", type=int),
    "--scheduler": _argument("scheduler", "join a running Dask cluster", metavar="ADDRESS"),
    "--block-size": _argument(
        "block_size", "side of what is mapped and saved at once", metavar="PIXELS", type=int
    ),
}
# A key, maybe after + or ++, and =; or ~ and a key.
_OVERRIDE = re.compile(r"(\+{0,2}|~)(hydra/)?[A-Za-z_][\w.]*=|~[A-Za-z_][\w.]*$")

_COMMANDS = {
    "demo": ("train, calibrate and vectorize on synthetic roofs", _OUT | _DEVICE),
    "tile": ("cut a labelled data set from orthophotos and polygons", _TILING | _OUT),
    "train": ("train a segmenter and calibrate it", _DATA | _OUT | _TRAINING | _TILE_GSD | _NETWORK),
    "calibrate": (
        "fit a temperature and thresholds on the val split, and write a calibrated copy of the checkpoint",
        _DATA | _CHECKPOINT | _OUT | _SPLIT | _TILE_GSD | _THRESHOLD | _NETWORK,
    ),
    "evaluate": (
        "score a checkpoint and its calibration on the test split; fits nothing",
        _DATA | _CHECKPOINT | _OUT | _SPLIT | _TILE_GSD | _RECORD | _THRESHOLD | _NETWORK,
    ),
    "vectorize": (
        "turn orthophotos into PV arrays with module counts and kWp",
        _IMAGE | _OUT | _ARRAYS | _SCALE | _RECORD | _THRESHOLD | _NETWORK,
    ),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Before Python 3.14, argparse takes the value in "--origin -122.3,37.8" for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _parser() -> _Parser:
    parser = _Parser(prog="pvlight", description="Calibrated maps of rooftop PV arrays.")
    parser.add_argument("--version", action="version", version=f"pvlight {version('pvlight')}")
    commands = parser.add_subparsers(dest="job", required=True, metavar="COMMAND")
    epilog = "Hydra overrides may follow, as key=value. `--cfg job` lists the keys and their defaults."
    for job, (purpose, arguments) in _COMMANDS.items():
        command = commands.add_parser(job, help=purpose, description=purpose, epilog=epilog)
        for name, options in arguments.items():
            if name.startswith("-"):
                command.add_argument(name, **options)
            else:
                command.add_argument(metavar=name, **options)
        command.add_argument("--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
        command.add_argument("--multirun", "-m", action="store_true", help="run each combination of key=a,b")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    parsed, unknown = parser.parse_known_args(argv)
    overrides = unknown
    if "IMAGE" in _COMMANDS[parsed.job][1]:
        # IMAGE takes any number of words, so argparse takes an override for OUT, or stops at a flag.
        words, overrides = [*parsed.image, parsed.out, *overrides], []
        while len(words) > 2 and _OVERRIDE.match(words[-1]):
            overrides.insert(0, words.pop())
        overrides += [word for word in words if word in unknown and word.startswith("-")]
        *parsed.image, parsed.out = words
    for override in overrides:
        if override.startswith("-") or not ("=" in override or override.startswith("~")):
            parser.prog += f" {parsed.job}"
            parser.error(f"{override} is neither a flag of this command nor a key=value override")
    keys = [options["dest"] for options in _COMMANDS[parsed.job][1].values()]
    from_flags = [
        f"{key}={_override_value(value)}" for key in keys if (value := getattr(parsed, key)) is not None
    ]
    hydra_flags = (["--cfg", parsed.cfg] if parsed.cfg else []) + (["--multirun"] if parsed.multirun else [])
    launch(parsed.job, [*hydra_flags, *from_flags, *overrides])
