"""Sending the callback's charts to whichever loggers a Trainer has."""

import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch.utils.tensorboard.summary import hparams

from pvlight.checkpoints.storage import write_file
from pvlight.errors import warn
from pvlight.training.namespaces import is_a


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
        str(key): v if isinstance(v, bool | int | float) else str(v) for key, v in hyperparameters.items()
    }
    logger: Any
    for logger in trainer.loggers:
        if is_a(logger, "TensorBoardLogger") and trainer.is_global_zero:
            logger.experiment.add_custom_scalars({"Raw and calibrated": charts})
            # Unlike log_hyperparams, this logs no placeholder value for each tag.
            for summary in hparams(plain, {prefix + name: 0 for name in figures}):
                logger.experiment.file_writer.add_summary(summary)


def log_chart(trainer: Trainer, name: str, chart: Figure) -> None:
    """Log ``chart`` as an image to every logger, or save it as a PNG for loggers that take no images."""
    canvas = FigureCanvasAgg(chart)
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    for logger in trainer.loggers:
        try:
            _log_image(trainer, logger, name, image)
        except Exception as error:  # An unreachable dashboard must not end a training run.
            warn(f"{type(logger).__name__} could not log the {name} diagram: {error}")


def _log_image(trainer: Trainer, logger: Any, name: str, image: Image.Image) -> None:
    step = trainer.global_step
    file_name = f"{'test-' if trainer.testing else ''}{name.rpartition('/')[2]}-step{step:07}.png"
    if is_a(logger, "TensorBoardLogger"):
        logger.experiment.add_image(name, np.asarray(image), step, dataformats="HWC")
    elif is_a(logger, "MLFlowLogger"):
        logger.experiment.log_image(logger.run_id, image, f"calibration/{file_name}")
    elif callable(log_image := getattr(logger, "log_image", None)):
        log_image(name, [image], step=step)
    else:
        image.save(png := io.BytesIO(), "PNG")
        write_file(
            f"{logger.log_dir or logger.save_dir or trainer.default_root_dir}/{file_name}", png.getvalue()
        )
