"""The ``pvlight`` command. Every argument and flag is shorthand for a Hydra override."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NamedTuple, NoReturn

from pvlight.jobs.launch import launch
from pvlight.jobs.overrides import quoted


class _Flag(NamedTuple):
    key: str
    help: str
    metavar: str | None = None
    action: Any = "store"


class _Command(NamedTuple):
    help: str
    positionals: list[_Flag]
    flags: dict[str, _Flag]


_DATA = _Flag("data.root", "folder of {train,val,test}/{images,masks}, or a manifest.jsonl", "DATA")
_CHECKPOINT = _Flag("checkpoint", "a checkpoint, such as best.ckpt", "CHECKPOINT")
_OUT = _Flag("out", "folder for the results", "OUT")
_DEVICE = {
    "--device": _Flag("device", "auto, cpu, cuda or mps"),
    "--precision": _Flag("precision", "auto, 32, bf16 or 16"),
}
_NETWORK = _DEVICE | {
    "--tta": _Flag("tta", "test-time augmentation: none, flips, rot4 or d4", "MODE"),
    "--tile-size": _Flag("tile_size", "side of the network's input", "PIXELS"),
    "--method": _Flag("method", "calibration method: temperature or platt"),
}
_PREDICTION = _NETWORK | {
    "--threshold": _Flag(
        "threshold", "a number, or high-recall, balanced, max-iou, high-precision or clutter-rejection"
    ),
    "--trust-checkpoint": _Flag(
        "trust_checkpoint", "open a checkpoint with pickled objects, which can run code", action="store_true"
    ),
}
_TILE_GSD = {"--gsd": _Flag("data.gsd", "metres per pixel of tiles that do not state it", "METRES")}
_SPLIT = {"--split": _Flag("split", "train, val or test")}
_RECORD = {
    "--calibrate": _Flag(
        "calibrate",
        "insist on the checkpoint's calibration, or go without",
        action=argparse.BooleanOptionalAction,
    )
}

_COMMANDS = {
    "demo": _Command("train, calibrate and vectorize on synthetic roofs", [_OUT], _DEVICE),
    "train": _Command(
        "train a segmenter and calibrate it",
        [_DATA, _OUT],
        _NETWORK | _TILE_GSD | {"--resume": _Flag("resume", "go on from OUT/last.ckpt", action="store_true")},
    ),
    "calibrate": _Command(
        "fit T* and τ* on the val split, and write a calibrated copy of the checkpoint",
        [_DATA, _CHECKPOINT, _OUT],
        _PREDICTION | _TILE_GSD | _SPLIT,
    ),
    "evaluate": _Command(
        "score a checkpoint and its calibration on the test split; fits nothing",
        [_DATA, _CHECKPOINT, _OUT],
        _PREDICTION | _TILE_GSD | _SPLIT | _RECORD,
    ),
    "vectorize": _Command(
        "turn an orthophoto into PV arrays with module counts and kWp",
        [_Flag("image", "a GeoTIFF, PNG or JPEG", "IMAGE"), _OUT],
        {"--checkpoint": _CHECKPOINT}
        | _RECORD
        | _PREDICTION
        | {
            "--gsd": _Flag("gsd", "metres per pixel of an image that does not state it", "METRES"),
            "--origin": _Flag("origin", "top left corner of an image without a position", "X,Y"),
            "--source-crs": _Flag("source_crs", "the image's coordinate system, such as EPSG:25833", "CRS"),
            "--crs": _Flag("crs", "the output's coordinate system; EPSG:4326 gives RFC 7946", "CRS"),
        },
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _parser() -> _Parser:
    parser = _Parser(prog="pvlight", description="Calibrated maps of rooftop PV arrays.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"pvlight {version('pvlight')}")
    commands = parser.add_subparsers(dest="job", required=True, metavar="COMMAND")
    for job, command in _COMMANDS.items():
        one = commands.add_parser(
            job,
            help=command.help,
            description=command.help,
            epilog="Hydra overrides may follow, as key=value. `--cfg job` lists the keys and their defaults.",
            allow_abbrev=False,
        )
        for positional in command.positionals:
            one.add_argument(positional.key, metavar=positional.metavar, help=positional.help)
        for name, flag in command.flags.items():
            shown: dict[str, Any] = {"metavar": flag.metavar} if flag.metavar else {}
            one.add_argument(name, dest=flag.key, action=flag.action, default=None, help=flag.help, **shown)
        one.add_argument("--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
        one.add_argument("--multirun", "-m", action="store_true", help="run every combination of key=a,b,…")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    parsed, overrides = parser.parse_known_args(argv)
    if unknown := [
        one for one in overrides if one.startswith("-") or not ("=" in one or one.startswith("~"))
    ]:
        parser.prog += f" {parsed.job}"
        parser.error(f"{unknown[0]} is neither a flag of this command nor a key=value override")
    command = _COMMANDS[parsed.job]
    values = {flag.key: getattr(parsed, flag.key) for flag in (*command.positionals, *command.flags.values())}
    from_flags = [
        f"{key}={quoted(value) if isinstance(value, str) else value}"
        for key, value in values.items()
        if value is not None
    ]
    hydra_flags = (["--cfg", parsed.cfg] if parsed.cfg else []) + (["--multirun"] if parsed.multirun else [])
    launch(parsed.job, [*hydra_flags, *from_flags, *overrides])
