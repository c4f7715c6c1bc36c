"""Sending the callback's figures and charts to whichever loggers a Trainer has."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch.utils.tensorboard.summary import hparams

from pvlight.errors import listed, public_text, warn
from pvlight.files import write_file


def log_figures(
    trainer: Trainer,
    module: LightningModule,
    prefix: str,
    figures: Mapping[str, float],
    taken: set[str],
) -> None:
    """Log each figure, unless the module has logged its name in this pass or the name is ``taken``."""
    taken = taken | set(trainer.callback_metrics)
    if skipped := [prefix + figure for figure in figures if prefix + figure in taken]:
        cure = "For both, set prefix='calibration/'."
        warn(f"The module logs {listed(skipped)}, so the callback skips it. {cure}")
    has_mlflow = any(is_a(logger, "MLFlowLogger") for logger in trainer.loggers)
    # All ranks hold the same values, so reducing by the maximum does not change them.
    log = partial(module.log, sync_dist=trainer.world_size > 1, reduce_fx="max")
    with _apart_from_the_module(module):
        for figure, value in figures.items():
            if prefix + figure in taken:
                continue
            logged = torch.tensor(value, dtype=torch.float32, device=module.device)
            if has_mlflow and "/" in figure:
                # MLflow keeps a name as a path, so val/iou/road cannot be beside val/iou.
                log(prefix + re.sub(r"[^\w .-]", "_", figure), logged)
                log(prefix + figure, logged, logger=False)
            else:
                log(prefix + figure, logged, prog_bar=figure == "iou")


def class_tags(names: Sequence[str]) -> list[str]:
    """Return the names that classes are logged under. One that several classes have gets their numbers."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} {number}" for number, name in enumerate(names)]


def log_chart(trainer: Trainer, loggers: Iterable[Any], name: str, chart: Figure) -> None:
    """Log ``chart`` as an image to ``loggers``, or save it as a PNG for those that take no images."""
    canvas = FigureCanvasAgg(chart)
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    for logger in loggers:
        try:
            _log_image(trainer, logger, name, image)
        except Exception as error:  # An unreachable dashboard must not end a training run.
            warn(f"{type(logger).__name__} could not log the {name} diagram: {error}")


def tensorboards(trainer: Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")]


def forget_figures(trainer: Trainer, prefix: str, names: Iterable[str]) -> None:
    """Drop the values of an earlier pass. Any that are there at the end of this one are the module's own."""
    logged = trainer.callback_metrics
    for name in names:
        logged.pop(prefix + name, None)


def prepare_tensorboard(
    trainer: Trainer,
    hyperparameters: Mapping[str, Any],
    prefix: str,
    scores: Iterable[str],
    figures: Iterable[str],
) -> None:
    """Set up TensorBoard's custom charts and its table of hyperparameters.

    Each of ``scores`` gets a chart of its raw and its calibrated value. The table shows the latest values of
    the metrics named in ``figures``. TensorBoard keeps only the first list of such metrics in a run, so this
    must be called before Lightning logs its own.
    """
    tag = re.escape(prefix)  # A chart's tags are regular expressions.
    charts = {name: ["Multiline", [f"^{tag}{name}$", f"^{tag}{name}_calibrated$"]] for name in scores}
    plain = {
        str(key): v if isinstance(v, bool | int | float) else public_text(str(v))
        for key, v in hyperparameters.items()
    }
    for logger in tensorboards(trainer):
        if trainer.is_global_zero:
            logger.experiment.add_custom_scalars({"Raw and calibrated": charts})
            # Unlike log_hyperparams, this logs no placeholder value for each tag.
            for summary in hparams(plain, {prefix + name: 0 for name in figures}):
                logger.experiment.file_writer.add_summary(summary)


def prefix_in_test(prefix: str) -> str:
    """Return the prefix of the held-out figures: ``test/`` for ``val/``, and ``test/own/`` for ``own/``."""
    renamed, count = re.subn(r"(?<![a-z])val(id(ation)?)?(?![a-z])", "test", prefix)
    return renamed if count else f"test/{prefix}"


def is_a(value: object, *class_names: str) -> bool:
    """Return whether ``value`` is an instance of a class with one of these names, or of a subclass.

    ``lightning.pytorch`` and ``pytorch_lightning`` are two copies of every class, and ``isinstance`` would
    see only one of them.
    """
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


@contextmanager
def _apart_from_the_module(module: LightningModule) -> Iterator[None]:
    """Log as if from the hook at the start of the epoch, so that the module's own values replace ours.

    Lightning refuses a name that is logged twice from one hook, and the module's hook at the end of the
    epoch runs after the callback's. No public member avoids this. If the private one is gone, this does
    nothing.
    """
    attribute = "_current_fx_name"
    hook = getattr(module, attribute, None)
    if hook:
        setattr(module, attribute, hook.replace("epoch_end", "epoch_start"))
    try:
        yield
    finally:
        setattr(module, attribute, hook)


def _log_image(trainer: Trainer, logger: Any, name: str, image: Image.Image) -> None:
    step = trainer.global_step
    file_name = f"{name.rpartition('/')[2]}-step{step:07}.png"
    if trainer.testing:
        file_name = f"test-{file_name}"
    if is_a(logger, "TensorBoardLogger"):
        logger.experiment.add_image(name, np.asarray(image), step, dataformats="HWC")
    elif is_a(logger, "MLFlowLogger"):
        logger.experiment.log_image(logger.run_id, image, f"calibration/{file_name}")
    elif callable(log_image := getattr(logger, "log_image", None)):
        log_image(name, [image], step=step)
    else:
        png = io.BytesIO()
        image.save(png, "PNG")
        folder = logger.log_dir or logger.save_dir or trainer.default_root_dir
        write_file(f"{folder}/{file_name}", png.getvalue())
