"""The callback that calibrates a network after each validation, and scores that calibration in a test."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pytorch_lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from pvlight.calibration.charts import evaluation_charts
from pvlight.calibration.record import TASKS, CalibrationRecord
from pvlight.calibration.scaling import METHODS
from pvlight.calibration.tallies import Tally, figure_names, score_names
from pvlight.calibration.tensors import BadValuesError
from pvlight.callback.batches import Counted, CountingPass, Extract, LogitSource
from pvlight.callback.dashboards import (
    forget_figures,
    log_chart,
    log_figures,
    prefix_in_test,
    prepare_tensorboard,
)
from pvlight.callback.records import RecordKeeper, state_to_be_saved
from pvlight.checkpoints.torch_file import Checkpoint
from pvlight.errors import InputError, check_choice, check_range, warn


class CalibrationCallback(Callback, pytorch_lightning.Callback):
    """A Lightning callback that calibrates a network after each validation, in fixed memory.

    It counts the validation logits, measures their calibration, and fits the temperature T* that minimizes
    the negative log-likelihood. For sigmoid outputs it also fits the threshold τ* that maximizes the IoU. The
    fit is in `record`, and in each checkpoint that holds exactly the validated weights. `trainer.test` fits
    nothing, and scores that record on held-out data.

    The callback logs `val/ece`, `val/mce`, `val/nll`, `val/brier` and `val/foreground_ece`, each also with
    the suffix `_calibrated`, as well as `val/temperature`, `val/iou` and `val/dice`. A multi-class task adds
    `val/classwise_ece`, and the others add `val/threshold`. A test logs the same under `test/`.

    | task | logits | target |
    |---|---|---|
    | `binary` | (N, ...), (N, 1, ...) or (N, 2, ...) | (N, ...) or (N, 1, ...), of 0 and 1 |
    | `multiclass` | (N, C, ...) | (N, ...) or (N, 1, ...), of 0 to C − 1; or one-hot |
    | `multilabel` | (N, C, ...) | (N, C, ...), of 0 and 1 |

    Args:
        logits_key: The key of the logits in the dict that the step returns. With `logits_from`, it is their
            key or index in that submodule's output, unless the output is a tensor.
        target_key: The key of the labels in that dict. With `logits_from`, their key or index in the batch.
        ignore_index: A label whose pixels are not counted.
        method: The scaler to use: `temperature`, `platt` or `isotonic`. All three are fitted and stored. A
            multi-class task has only `temperature`.
        task: `binary`, `multiclass` or `multilabel`. Without it the task is binary, and input that is not
            plainly binary is refused.
        class_names: A name for each class or label, for the charts. A binary task needs only the positive's.
        logits_from: The name of the submodule whose output is the logits, such as `model`. The steps can
            then return anything, and the network is not run again.
        extract: A function `(module, outputs, batch) -> (logits, target)` that replaces the two keys.
        dataloader_idx: The validation or test loader to use, if there are several.
        gsd: The resolution of the validation images in metres per pixel, to be stored in the record.
        prefix: The prefix of the logged names. Change it if your module logs its own `val/iou`. A test
            replaces its word `val` by `test`, or else puts `test/` before it.

    Examples:
        >>> import torch
        >>> from lightning.pytorch import LightningModule, Trainer
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from pvlight import CalibrationCallback, load_calibration
        >>> class Overconfident(LightningModule):
        ...     def validation_step(self, batch, batch_idx):
        ...         inputs, target = batch
        ...         return {"logits": 4 * inputs, "target": target}
        >>> data = TensorDataset(torch.tensor([1.0] * 4 + [-1.0] * 4), torch.tensor([1, 1, 1, 0, 0, 0, 0, 1]))
        >>> trainer = Trainer(
        ...     callbacks=[CalibrationCallback()], accelerator="cpu", logger=False, enable_progress_bar=False
        ... )
        >>> (scores,) = trainer.validate(Overconfident(), DataLoader(data, batch_size=4), verbose=False)
        >>> round(scores["val/ece"], 2), round(scores["val/ece_calibrated"], 2)
        (0.23, 0.0)
        >>> trainer.save_checkpoint("calibrated.ckpt")
        >>> round(load_calibration("calibrated.ckpt").temperature, 2)
        3.64
    """

    def __init__(
        self,
        logits_key: str | int = "logits",
        target_key: str | int = "target",
        ignore_index: int | None = None,
        method: str = "temperature",
        *,
        task: Literal["binary", "multiclass", "multilabel"] | None = None,
        class_names: Sequence[str] | None = None,
        logits_from: str | None = None,
        extract: Extract | None = None,
        dataloader_idx: int = 0,
        gsd: float | None = None,
        prefix: str = "val/",
    ) -> None:
        if method == "auto":
            raise InputError("method='auto' needs groups of tiles. Use `pvlight calibrate --method auto`.")
        check_choice("method", method, METHODS)
        check_choice("task", "binary" if task is None else task, TASKS)
        check_range("gsd, in metres per pixel,", gsd, 0, math.inf)
        if task == "multiclass" and method != "temperature":
            raise InputError(f"method={method!r} is for sigmoids. task='multiclass' has only 'temperature'.")
        if logits_from is not None and (extract or not isinstance(logits_from, str)):
            raise InputError("logits_from is the name of a submodule, such as 'model', in place of extract=.")
        if isinstance(class_names, Mapping | set):
            kind = type(class_names).__name__
            raise InputError(f"class_names must be a list in the order of the channels, not a {kind}.")
        if isinstance(class_names, str):
            class_names = [class_names]
        self.logits_key = logits_key
        self.target_key = target_key
        self.ignore_index = ignore_index
        self.method = method
        self.task = task
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self.logits_from = logits_from
        self.extract = extract
        self.dataloader_idx = dataloader_idx
        self.gsd = gsd
        self.prefix = prefix
        self._keeper = RecordKeeper()
        self._source = LogitSource(logits_key, target_key, extract, logits_from)
        self._pass: CountingPass | None = None
        self._modules_names: set[str] = set()  # What the module logged in the sanity check.

    @property
    def record(self) -> CalibrationRecord | None:
        """The last fit, or the one that was restored from a checkpoint. It is None if there is neither."""
        return self._keeper.record

    @property
    def state_key(self) -> str:
        """The key of the saved state. A resumed run restores the record only if these settings match."""
        names = ["logits_key", "target_key", "ignore_index", "method", "dataloader_idx"]
        if self._task != "binary":
            names.append("task")
        settings = {name: getattr(self, name) for name in names}
        return f"{type(self).__qualname__}{settings!r}"

    @property
    def _task(self) -> str:
        return self.task or "binary"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if len([one for one in callbacks if isinstance(one, CalibrationCallback)]) > 1:
            raise InputError("A checkpoint holds one calibration. Give the Trainer one CalibrationCallback.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keeper.check_weights(trainer, pl_module)
        hyperparameters = {
            "calibration_method": self.method,
            **getattr(getattr(trainer, "datamodule", None), "hparams", {}),
            **pl_module.hparams,
        }
        prepare_tensorboard(
            trainer, hyperparameters, self.prefix, score_names(self._task), figure_names(self._task)
        )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module, self.prefix, trainer.val_dataloaders)

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._source.forget()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # This also runs in the sanity check, so that a wrong setup fails before the first epoch.
        if self._pass and dataloader_idx == self._pass.loader_idx:
            logits, target = self._source.pair(trainer, pl_module, outputs, batch)
            if self._pass.channels is None:
                # Weight averaging swaps the weights in the hooks before the batches, so they are read now.
                self._pass.fingerprint = self._keeper.fingerprint(pl_module)
            self._pass.add(logits, target, batch_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        running = self._stop()
        if not running or trainer.sanity_checking:
            return
        try:
            counted = running.finish()
        except BadValuesError as error:
            self._skip_calibration(error)
            # Log NaN, since a monitor would otherwise find no value or a stale one.
            figures = dict.fromkeys(figure_names(self._task), math.nan)
        else:
            self._fit(counted)
            title = f"Epoch {trainer.current_epoch}"
            figures = self._evaluate(trainer, counted.tally, self.record, self.prefix, title)
        log_figures(trainer, pl_module, self.prefix, figures, self._modules_names)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            self._modules_names = set(trainer.callback_metrics)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        try:
            self._start(trainer, pl_module, prefix_in_test(self.prefix), trainer.test_dataloaders)
        except InputError as error:
            warn(f"CalibrationCallback cannot score this test. {error}")

    def on_test_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._source.forget()

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._pass and not self._pass.fault:
            try:
                self.on_validation_batch_end(*args, **kwargs)
            except Exception as error:  # A test_step that was not written for the callback must still run.
                self._pass.fault = str(error) or type(error).__name__

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        running = self._stop()
        if not running:
            return
        try:
            counted = running.finish()
        except BadValuesError as error:
            warn(f"CalibrationCallback cannot score this test. {error}")
            return
        prefix = prefix_in_test(self.prefix)
        record = self._keeper.record_of(counted.fingerprint)
        figures = self._evaluate(trainer, counted.tally, record, prefix, "Test")
        if record is None:
            warn(
                f"The test's figures are raw, not calibrated, because {self._keeper.why_not_applicable()}. "
                "Validate these weights first, or give trainer.test a ckpt_path that holds a record."
            )
            figures = {k: v for k, v in figures.items() if not k.endswith(("_calibrated", "temperature"))}
        elif record.method != self.method:
            warn(
                f"The test's figures are calibrated by the record's method, {record.method!r}, and not by "
                f"the callback's. To score {self.method!r}, validate these weights with this callback first."
            )
        log_figures(trainer, pl_module, prefix, figures, set())

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._stop()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        self._keeper.store(checkpoint, pl_module, state_to_be_saved(self, trainer, pl_module, checkpoint))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        """Outside `fit`, restore the record of the checkpoint's weights, whichever callback saved it."""
        if trainer.state.fn != "fit":
            self._keeper.restore(checkpoint, pl_module, self._task)
            # Lightning goes on to load the saved state, whose record may belong to earlier weights.
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        stored = self.record.to_dict() if self.record else None
        return {"record": stored, "none_because": self._keeper.none_because}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored = state_dict["record"]
        self._keeper.record = CalibrationRecord.from_dict(stored) if stored else None
        self._keeper.none_because = state_dict["none_because"]

    def _start(self, trainer: Trainer, module: LightningModule, prefix: str, loaders: Any) -> None:
        """Begin a pass over the chosen one of ``loaders``."""
        self._stop()
        self._keeper.check_weights(trainer, module)
        loaders = CombinedLoader(loaders).flattened
        index = 0 if trainer.testing and len(loaders) == 1 else self.dataloader_idx
        if not 0 <= index < len(loaders):
            kind = "test" if trainer.testing else "validation"
            raise InputError(f"dataloader_idx is {index}, but there are {len(loaders)} {kind} loaders.")
        forget_figures(trainer, prefix, figure_names(self._task))
        self._source = LogitSource(self.logits_key, self.target_key, self.extract, self.logits_from)
        self._source.attach(module)
        self._pass = CountingPass(
            self.task, self.class_names, self.ignore_index, index, loaders[index], module.device
        )
        if trainer.testing and self.record and self.task == "multiclass":
            self._pass.temperature = self.record.temperature

    def _stop(self) -> CountingPass | None:
        """End the pass that is running, if there is one, and return it."""
        self._source.detach()
        running = self._pass
        self._pass = None
        return running

    def _fit(self, counted: Counted) -> None:
        try:
            self._keeper.record = counted.tally.fit(
                fingerprint=counted.fingerprint or "",
                tta="none",
                tile_size=counted.tile_size,
                gsd=None if self.gsd is None else float(self.gsd),
                method=str(self.method),
                class_names=self.class_names,
            )
        except Exception as error:  # A failed fit must not end the training run.
            self._skip_calibration(error)

    def _skip_calibration(self, error: Exception) -> None:
        self._keeper.drop(f"the last validation could not be calibrated ({str(error).rstrip('.')})")
        warn(f"This validation could not be calibrated. {error}")

    def _evaluate(
        self, trainer: Trainer, tally: Tally, record: CalibrationRecord | None, prefix: str, title: str
    ) -> dict[str, float]:
        """Log the charts, and return the figures."""
        evaluation = tally.evaluate(record)
        if trainer.is_global_zero and trainer.loggers:
            names = self.class_names or (record.class_names if record else None)
            for name, chart in evaluation_charts(evaluation, self._task, names, title).items():
                log_chart(trainer, prefix + name, chart)
        return evaluation.figures
