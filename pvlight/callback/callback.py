"""The callback that calibrates a network after each validation, and scores that calibration in a test."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import pytorch_lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader, rank_zero_info

from pvlight.calibration.charts import evaluation_charts
from pvlight.calibration.choice import AUTO, Choice
from pvlight.calibration.evaluation import CLASS_FIGURES, Evaluation, figure_names, score_names, warn_if_worse
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.tasks import MAX_LABELS, FitOptions, listed_names
from pvlight.calibration.tensors import BadValuesError, IgnoreIndex, ignored_labels
from pvlight.callback.batches import Counted, CountingPass, Extract, LogitSource
from pvlight.callback.dashboards import (
    class_tags,
    forget_figures,
    log_chart,
    log_figures,
    prefix_in_test,
    prepare_tensorboard,
    tensorboards,
)
from pvlight.callback.gallery import Gallery
from pvlight.callback.records import RecordKeeper, state_to_be_saved
from pvlight.checkpoints.torch_file import Checkpoint
from pvlight.errors import InputError, check_range, warn


class CalibrationCallback(Callback, pytorch_lightning.Callback):
    """A Lightning callback that calibrates a network after each validation, in fixed memory.

    It counts the validation logits, measures their calibration, and fits the temperature T* that minimizes
    the negative log-likelihood. For sigmoid outputs it also fits the threshold τ* that maximizes the IoU.
    Where a temperature is clearly not enough, as after a loss with class weights, it uses Platt's fit or a
    bias for each class. The fit is in `record`, and in each checkpoint that holds exactly the validated
    weights. `trainer.test` fits nothing, and scores that record on held-out data.

    The callback logs `val/ece`, `val/mce`, `val/nll`, `val/brier`, `val/foreground_ece` and `val/area_ratio`,
    each also with the suffix `_calibrated`, as well as `val/temperature`, `val/iou` and `val/dice`. A
    multi-class task adds `val/classwise_ece`, and the others add `val/threshold`. Each class has
    `val/iou/NAME`, `val/foreground_ece/NAME` and `val/area_ratio/NAME`. A test logs the same under `test/`.

    | task | logits | target |
    |---|---|---|
    | `binary` | (N, ...), (N, 1, ...) or (N, 2, ...) | (N, ...) or (N, 1, ...), of 0 and 1 |
    | `multiclass` | (N, C, ...) | (N, ...) or (N, 1, ...), of 0 to C − 1; or one-hot |
    | `multilabel` | (N, C, ...) | (N, C, ...), of 0 and 1 |

    Args:
        logits_key: The key of the logits in the dict that the step returns. With `logits_from`, it is their
            key or index in that submodule's output, unless the output is a tensor.
        target_key: The key of the labels in that dict. With `logits_from`, their key or index in the batch.
        ignore_index: A label, or a list of labels, whose pixels are not counted.
        method: The scaler to use: `temperature`, `platt` or `isotonic`, and for a multi-class task
            `temperature` or `bias`. All are fitted and stored. `auto` keeps the temperature, unless `platt`
            or `bias` is clearly better on held-out images.
        task: `binary`, `multiclass` or `multilabel`. Without it the task is binary, and input that is not
            plainly binary is refused.
        class_names: A name for each class or label, for the charts and the logged names. A binary task needs
            only the positive's.
        logits_from: The name of the submodule whose output is the logits, such as `model`. The steps can
            then return anything, and the network is not run again.
        extract: A function `(module, outputs, batch) -> (logits, target)` that replaces the two keys.
        dataloader_idx: The validation or test loader to use, if there are several.
        gsd: The resolution of the validation images in metres per pixel, to be stored in the record.
        prefix: The prefix of the logged names. Change it if your module logs its own `val/iou`. A test
            replaces its word `val` by `test`, or else puts `test/` before it.
        target_recall: Adds the operating point `target-recall`, at which the average new image has at least
            this recall, such as 0.9. It is for binary and multi-label tasks.
        tta: The test-time augmentation that gave the logits, to be stored in the record. By default it is
            `none`, and unknown with `extract`.
        worst_images: How many of the images with the most confident errors TensorBoard shows, up to 32.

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
        ignore_index: IgnoreIndex = None,
        method: str = AUTO,
        *,
        task: Literal["binary", "multiclass", "multilabel"] | None = None,
        class_names: Sequence[str] | None = None,
        logits_from: str | None = None,
        extract: Extract | None = None,
        dataloader_idx: int = 0,
        gsd: float | None = None,
        prefix: str = "val/",
        target_recall: float | None = None,
        tta: str | None = None,
        worst_images: int = 4,
    ) -> None:
        check_range("gsd, in metres per pixel,", gsd, 0, math.inf)
        check_range("worst_images", worst_images, 0, 32)
        if logits_from is not None and (extract or not isinstance(logits_from, str)):
            raise InputError("logits_from is the name of a submodule, such as 'model', in place of extract=.")
        self.logits_key = logits_key
        self.target_key = target_key
        self.ignore_index = ignore_index
        self.method = method
        self.task = task
        self.class_names = listed_names(class_names)
        self.logits_from = logits_from
        self.extract = extract
        self.dataloader_idx = dataloader_idx
        self.gsd = gsd
        self.prefix = prefix
        self.target_recall = target_recall
        self.tta = tta
        self.worst_images = worst_images
        self._options()  # It checks them.
        self._keeper = RecordKeeper()
        self._source = LogitSource(logits_key, target_key, extract, logits_from)
        self._pass: CountingPass | None = None
        self._modules_names: set[str] = set()  # What the module logged in the sanity check.
        self._class_figure_names: set[str] = set()  # What the callback logged in earlier passes.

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
        if self.method == AUTO:  # The default was once the temperature, and those runs can still be resumed.
            settings["method"] = "temperature"
        if not isinstance(self.ignore_index, int | None):
            settings["ignore_index"] = ignored_labels(self.ignore_index)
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
            if not self._pass.channels and not trainer.sanity_checking:
                # Weight averaging swaps the weights in the hooks before the batches, so they are read now.
                self._pass.weights = self._keeper.weights(pl_module)
            self._pass.add(logits, target, batch, batch_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        running = self._stop()
        if not running or trainer.sanity_checking:
            return
        try:
            counted = running.finish()
        except BadValuesError as error:
            self._skip_calibration(error)
            # Log NaN, since a monitor would otherwise find no value or a stale one.
            evaluation = Evaluation(dict.fromkeys(figure_names(self._task), math.nan), {}, {})
        else:
            self._fit(counted)
            title = f"Epoch {trainer.current_epoch}"
            evaluation = self._evaluate(trainer, counted, self.record, self.prefix, title)
        figures = evaluation.figures | self._class_figures(evaluation, running.channels)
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
        record = self._keeper.record_of(counted.weights.fingerprint if counted.weights else None)
        evaluation = self._evaluate(trainer, counted, record, prefix, "Test")
        figures = evaluation.figures
        if record is None:
            warn(
                f"The test's figures are raw, not calibrated, because {self._keeper.why_not_applicable()}. "
                "Validate these weights first, or give trainer.test a ckpt_path that holds a record."
            )
            figures = {k: v for k, v in figures.items() if not k.endswith(("_calibrated", "temperature"))}
        elif self.method not in (AUTO, record.method):
            warn(
                f"The test's figures are calibrated by the record's method, {record.method!r}, and not by "
                f"the callback's. To score {self.method!r}, validate these weights with this callback first."
            )
        if self._task == "multilabel":
            names = self._names() or range(running.channels)
            warn_if_worse({f"label {names[i]!r}": scores for i, scores in evaluation.by_class.items()})
        else:
            warn_if_worse({"the test": evaluation.top_label or evaluation.by_class[0]})
        figures = figures | self._class_figures(evaluation, running.channels)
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
            self._keeper.restore(checkpoint, pl_module, self._task, self.tta or "none")
            # Lightning goes on to load the saved state, whose record may belong to earlier weights.
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        record = self.record
        return {
            "record": record.to_dict() if record else None,
            "checksums": sorted(record.checksums) if record and record.checksums is not None else None,
            "none_because": self._keeper.none_because,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        record = CalibrationRecord.from_dict(state_dict["record"]) if state_dict["record"] else None
        if record and state_dict.get("checksums") is not None:
            record = replace(record, checksums=frozenset(state_dict["checksums"]))
        self._keeper.record = record
        self._keeper.none_because = state_dict["none_because"]

    def _options(self) -> FitOptions:
        return FitOptions(
            self.task, str(self.method), self.ignore_index, self.class_names, self.target_recall
        )

    def _names(self) -> list[str] | None:
        return self.class_names or (self.record.class_names if self.record else None)

    def _start(self, trainer: Trainer, module: LightningModule, prefix: str, loaders: Any) -> None:
        """Begin a pass over the chosen one of ``loaders``."""
        self._stop()
        self._keeper.check_weights(trainer, module)
        loaders = CombinedLoader(loaders).flattened
        index = 0 if trainer.testing and len(loaders) == 1 else self.dataloader_idx
        if not 0 <= index < len(loaders):
            kind = "test" if trainer.testing else "validation"
            raise InputError(f"dataloader_idx is {index}, but there are {len(loaders)} {kind} loaders.")
        forget_figures(trainer, prefix, [*figure_names(self._task), *self._class_figure_names])
        self._source = LogitSource(self.logits_key, self.target_key, self.extract, self.logits_from)
        self._source.attach(module)
        known = [Scaling()]
        if trainer.testing and self.record and self.record.task == "multiclass":
            known.append(self.record.scaling(self.record.method))
        # Other loggers upload what they are given, and the user's images may be private.
        is_shown = tensorboards(trainer) and not trainer.sanity_checking
        gallery = Gallery(
            int(self.worst_images) if is_shown else 0, self._task, self.ignore_index, self.record
        )
        self._pass = CountingPass(self._options(), index, loaders[index], module.device, gallery, known)

    def _stop(self) -> CountingPass | None:
        """End the pass that is running, if there is one, and return it."""
        self._source.detach()
        running = self._pass
        self._pass = None
        return running

    def _fit(self, counted: Counted) -> None:
        earlier = self.record
        fingerprint, checksums = counted.weights or ("", None)
        try:
            record = counted.tally.fit(
                str(self.method),
                fingerprint=fingerprint,
                # What `extract` returns may be averaged over views, resized, or joined from tiles.
                tta=self.tta or (None if self.extract else "none"),
                tile_size=None if self.extract else counted.tile_size,
                gsd=None if self.gsd is None else float(self.gsd),
                class_names=self.class_names,
            )
        except Exception as error:  # A failed fit must not end the training run.
            self._skip_calibration(error)
            return
        self._keeper.record = replace(record, checksums=checksums)
        if record.chosen_because and not (earlier and earlier.method == record.method):
            rank_zero_info(f"CalibrationCallback: {Choice(record.method, record.chosen_because)}")

    def _skip_calibration(self, error: Exception) -> None:
        self._keeper.drop(f"the last validation could not be calibrated ({str(error).rstrip('.')})")
        warn(f"This validation could not be calibrated. {error}")

    def _evaluate(
        self, trainer: Trainer, counted: Counted, record: CalibrationRecord | None, prefix: str, title: str
    ) -> Evaluation:
        """Score the pass, and log its charts."""
        evaluation = counted.tally.evaluate(record)
        if not (trainer.is_global_zero and trainer.loggers):
            return evaluation
        for name, chart in evaluation_charts(evaluation, self._task, self._names(), title).items():
            log_chart(trainer, trainer.loggers, prefix + name, chart)
        if counted.gallery.examples:
            picture = counted.gallery.picture(record, self._names(), title)
            log_chart(trainer, tensorboards(trainer), prefix + "worst_images", picture)
        if record and record.chosen_because and not trainer.testing:
            choice = str(Choice(record.method, record.chosen_because))
            for logger in tensorboards(trainer):
                logger.experiment.add_text(prefix + "method", choice, trainer.global_step)
        return evaluation

    def _class_figures(self, evaluation: Evaluation, channels: int) -> dict[str, float]:
        """Return each class's figures by name. A binary task has them only if its class has a name."""
        names = self._names()
        if self._task == "binary":
            tags = dict(enumerate(names[-1:] if names else []))
        else:
            tags = dict(enumerate(class_tags(names or [str(i) for i in range(channels)])[:MAX_LABELS]))
        ignored = ignored_labels(self.ignore_index) if self._task == "multiclass" else []
        by_tag = {tag: evaluation.class_figures(i) for i, tag in tags.items() if i not in ignored}
        figures = {f"{name}/{tag}": own[name] for name in CLASS_FIGURES for tag, own in by_tag.items()}
        self._class_figure_names |= figures.keys()
        return figures
