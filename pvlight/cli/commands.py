"""Each command: one call of the library, and printing its result.

A command gets its library function's keyword arguments, and ``out``. Where that function writes nothing
itself, the command checks ``out`` before the work and writes the result after it. It imports what it needs
when it runs, so that no command loads what only another needs.
"""

import json
import logging
import math
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

import pvlight
from pvlight.errors import IncompleteError
from pvlight.files import is_onnx
from pvlight.folders import check_out, reading
from pvlight.training.config import quoted, typed

log = logging.getLogger(__name__)


def run_tile(**options: Any) -> None:
    tiles = pvlight.tile(**options)
    print(tiles)
    following = ["pvlight", "train", tiles.folder, tiles.folder.parent / "run", "experiment=cpu"]
    print_closing_lines([tiles.folder], following)


def run_train(cfg: DictConfig) -> float:
    """Train by the whole config, and return the best value of the monitored figure, for Hydra's sweepers."""
    from pvlight.inference.model import export_advice
    from pvlight.training.settings import TrainSettings
    from pvlight.training.train import fit_and_calibrate

    result = fit_and_calibrate(cfg)
    if result is None:  # Under DDP, only the first rank has a result.
        return math.nan
    print(result.audit)
    data, best = typed(TrainSettings, cfg).data, result.written[0]
    if result.audit.summary["device"] == "cpu":
        print(f"\n{export_advice(best, data.root)}")
    print_closing_lines(result.written, _evaluate_command(data.root, best, vars(data)))
    return result.score


def run_calibrate(out: str, **options: Any) -> None:
    from pvlight.audit.audit import calibrated_name

    folder, checkpoint = Path(out), options["model"]
    check_out(folder, [calibrated_name(is_onnx(checkpoint))], [checkpoint])
    audit = pvlight.calibrate(**options)
    written = audit.write(folder)
    print(audit)
    if options["threshold"]:
        log.info("--threshold does not become the default. Give it to evaluate and vectorize as well.")
    calibrated = folder / calibrated_name(audit.model.is_onnx)
    print_closing_lines(written, _evaluate_command(options["data"], calibrated, options))


def run_evaluate(out: str, **options: Any) -> None:
    folder = Path(out)
    check_out(folder)
    audit = pvlight.evaluate(**options)
    written = audit.write(folder)
    print(audit)
    print_closing_lines(written, _vectorize_command(folder.parent, options["model"]))


def run_export(**options: Any) -> None:
    exported = pvlight.export(**options)
    print(exported)
    following = [*_vectorize_command(exported.path.parent, exported.path), "--tta", "adaptive"]
    print_closing_lines([exported.path], [] if options["probabilities"] else following)


def run_vectorize(out: str, **options: Any) -> None:
    try:
        result = pvlight.vectorize(out=out, **options)
    except IncompleteError as error:
        _print_map(error.pv_map, out, following=[])
        raise
    if options["dry_run"]:
        print(result, "This was a dry run. Nothing was written.", sep="\n")
    else:
        _print_map(result, out, ["pvlight", "check", out, _beside(out, "review")])


def run_measure(out: str, formats: list[str], **options: Any) -> None:
    _check_map_out(out, formats)
    _write_and_print(pvlight.measure(**options), out, formats)


def run_check(out: str, pv_map: str, **options: Any) -> None:
    from pvlight.review.review import review_path

    if checked := pvlight.check(pv_map, out, **options):
        _print_map(checked, Path(out, "estimate"), following=[])
    else:
        print(f"Your work is saved in {review_path(out)}. The same command goes on from there.")


def run_adapt(out: str, pv_map: str, **options: Any) -> None:
    pvlight.adapt(pv_map, out=out, **options)
    checkpoint, model, summary = (Path(out, name) for name in ("best.ckpt", "model.onnx", "adaptation.json"))
    following = ["pvlight", "vectorize", "IMAGE", _beside(pv_map, "adapted"), "--checkpoint", model]
    is_better = json.loads(summary.read_bytes())["is_better"]
    print_closing_lines([checkpoint, model, summary], following if is_better else [])


def run_sample(out: str, pv_map: str, **options: Any) -> None:
    from pvlight.review.review import FILE, INSTRUCTIONS, review_path

    path = review_path(out)
    check_out(path.parent)
    with reading(path.parent):
        earlier = path if path.exists() else None
    review = pvlight.draw_sample(pv_map, extend=earlier, **options)
    review.write(path)
    print(review, "", sep="\n")
    if path.name == FILE:  # The page takes a folder, and finds the review by this name.
        command = shlex.join(["pvlight", "check", str(pv_map), str(path.parent)])
        print(f"To check it in the browser, which also estimates, run\n  {command}\n")
    print(f"To check it in QGIS, open {path} over the imagery.", INSTRUCTIONS, sep="\n")
    print_closing_lines([path], ["pvlight", "estimate", pv_map, path, _beside(pv_map, "checked")])


def run_estimate(out: str, formats: list[str], **options: Any) -> None:
    _check_map_out(out, formats)
    _write_and_print(pvlight.estimate(**options), out, formats)


def print_closing_lines(written: Iterable[Path], following: Iterable[object]) -> None:
    """Print the paths that a command wrote, and the command that usually comes next, if there is one."""
    print("", "Wrote", *(f"  {path}" for path in written), sep="\n")
    if command := shlex.join(map(str, following)):
        print(f"Next\n  {command}")


def _check_map_out(out: str, formats: list[str]) -> None:
    from pvlight.inventory.map_files import array_file_names

    check_out(out, array_file_names(formats))


def _print_map(pv_map: "pvlight.PVMap", folder: str | Path, following: Iterable[object]) -> None:
    print(pv_map)
    print_closing_lines([Path(folder, name) for name in pv_map.summary["files"]], following)


def _write_and_print(pv_map: "pvlight.PVMap", out: str, formats: list[str]) -> None:
    written = pv_map.write(out, formats)
    print(pv_map)
    print_closing_lines(written, ["qgis", written[0]])


def _evaluate_command(data: str, checkpoint: Path, options: Mapping[str, Any]) -> list[object]:
    """Return the command that evaluates ``checkpoint``, and reads the tiles as ``options`` say."""
    command = ["pvlight", "evaluate", data, checkpoint, checkpoint.parent / "evaluation"]
    if options["gsd"] is not None:
        command += ["--gsd", options["gsd"]]
    if (values := options["positive_values"]) is not None:
        command += ["--positive-values", ",".join(map(str, values)) if isinstance(values, list) else values]
    if options["mask_threshold"] is not None:
        command += ["--mask-threshold", options["mask_threshold"]]
    if options["mask_suffix"]:
        command.append(f"data.mask_suffix={quoted(options['mask_suffix'])}")
    return command


def _vectorize_command(folder: Path, checkpoint: object) -> list[object]:
    return ["pvlight", "vectorize", "IMAGE", folder / "map", "--checkpoint", checkpoint]


def _beside(folder: str, suffix: str) -> Path:
    """Return the path of a folder next to this one, such as ``map-review`` for ``map``."""
    return Path(folder).parent / f"{Path(folder).absolute().name}-{suffix}"
