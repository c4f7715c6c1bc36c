"""Getting the callback's figures to whichever loggers a Trainer has."""

from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure

from pvlight.files import atomic_outputs


def log_figure(trainer: Trainer, name: str, figure: Figure) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_figure(f"val/{name}", figure, trainer.global_step, close=False)
        else:
            with atomic_outputs(Path(logger.log_dir or logger.save_dir or trainer.default_root_dir)) as stage:
                figure.savefig(stage / f"{name}-step{trainer.global_step}.png")
