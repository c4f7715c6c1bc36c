"""The callback that calibrates a binary network after each validation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torchmetrics import MetricCollection

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.fitting import fit_record
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.metrics import BinaryECE, BinaryMCE
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scalers import SCALERS
from pvlight.calibration.scores import score
from pvlight.calibration.tensors import BadValuesError, channel_difference, check_shapes
from pvlight.calibration.thresholds import BEST, GRID, points
from pvlight.checkpoints.io import fingerprint
from pvlight.checkpoints.records import store_records
from pvlight.errors import InputError, check_choice, check_range, warn
from pvlight.reports.reliability import reliability_diagram
from pvlight.reports.threshold_curves import threshold_curves
from pvlight.training.batches import (
    from_outputs,
    head_channels,
    names_logged_in_steps,
    tensor_pair,
    validation_loaders,
    warn_if_softmax,
    without_padding,
)
from pvlight.training.dashboards import log_figure, prepare_tensorboard

_SCORES = ("ece", "mce", "nll", "brier")
_FIGURES = (*_SCORES, *(f"{name}_calibrated" for name in _SCORES), "temperature", "threshold", "iou")


class CalibrationCallback(Callback):
    """After each validation: measure ECE and MCE, fit T* and τ*, and keep them for the checkpoint.

    It logs ``val/ece``, ``val/mce``, ``val/nll`` and ``val/brier``, each also with the suffix
    ``_calibrated``, and ``val/temperature``, ``val/threshold`` and ``val/iou``. A checkpoint gets the
    record only if it holds exactly the validated weights; :func:`pvlight.load_calibration` reads it.

    Args:
        logits_key: where the dict that ``validation_step`` returns holds the logits: shaped like the
            target, or with a channel axis of length 1 or 2.
        target_key: where it holds the labels, 0 and 1.
        ignore_index: a label whose pixels are not counted.
        method: ``temperature``, ``platt`` or ``isotonic``. All are fitted; this one is put to use.
        extract: ``(module, outputs, batch) -> (logits, target)``, in place of the two keys.
        dataloader_idx: which of several validation loaders to calibrate on.
        gsd: metres per pixel of the validation images, to be noted in the record.
        prefix: of the names that it logs, for a module that logs a ``val/iou`` of its own.
    """

    def __init__(
        self,
        logits_key: str = "logits",
        target_key: str = "target",
        ignore_index: int | None = None,
        method: str = "temperature",
        *,
        extract: Callable[[Any, Any, Any], tuple[Tensor, Tensor]] | None = None,
        dataloader_idx: int = 0,
        gsd: float | None = None,
        prefix: str = "val/",
    ) -> None:
        if method == "auto":
            raise InputError("method='auto' needs groups of tiles. Use `pvlight calibrate --method auto`.")
        check_choice("method", method, SCALERS)
        check_range("gsd, in metres per pixel,", gsd, 0, math.inf)
        self.prefix = prefix
        self.logits_key, self.target_key, self.ignore_index = logits_key, target_key, ignore_index
        self.method, self.extract, self.dataloader_idx, self.gsd = method, extract, dataloader_idx, gsd
        self._record: CalibrationRecord | None = None
        self._none_because = "no validation had run in the process that saved it"

    @property
    def state_key(self) -> str:
        """A resumed run takes up the stored record only if it calibrates the same thing in the same way."""
        return self._generate_state_key(
            logits_key=self.logits_key,
            target_key=self.target_key,
            ignore_index=self.ignore_index,
            method=self.method,
            dataloader_idx=self.dataloader_idx,
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(one, CalibrationCallback) for one in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise InputError("A checkpoint holds one calibration. Give the Trainer one CalibrationCallback.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        hyperparameters = {
            "calibration_method": self.method,
            **getattr(getattr(trainer, "datamodule", None), "hparams", {}),
            **pl_module.hparams,
        }
        prepare_tensorboard(trainer, hyperparameters, self.prefix, _SCORES, _FIGURES)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not 0 <= self.dataloader_idx < (count := len(validation_loaders(trainer))):
            raise InputError(
                f"dataloader_idx is {self.dataloader_idx}, but there are {count} validation loaders."
            )
        self._histogram = LogitHistogram(self.ignore_index).to(pl_module.device)
        options: dict[str, Any] = {"from_logits": True, "ignore_index": self.ignore_index}
        errors = MetricCollection(
            {"ece": BinaryECE(**options), "mce": BinaryMCE(**options)}, compute_groups=[["ece", "mce"]]
        )
        self._errors = errors.to(pl_module.device)
        self._fingerprint, self._channels = "", 1
        self._tile_size: int | None = None
        self._fault: str | None = None

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Tensor | Mapping[str, Any] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx != self.dataloader_idx:
            return
        # Also in the sanity check, so that wrong wiring shows before the first epoch and not after it.
        if self.extract:
            with trainer.precision_plugin.val_step_context():
                pair = self.extract(pl_module, outputs, batch)
        else:
            pair = from_outputs(outputs, self.logits_key, self.target_key)
        logits, target = tensor_pair(pair)
        self._channels = head_channels(logits, target)
        if self._channels == 2:
            if batch_idx == 0:
                warn_if_softmax(logits)
            logits = channel_difference(logits)
        check_shapes(logits, target)
        if trainer.sanity_checking:
            return
        # Taken between batches: weight averaging swaps its weights in and out in the hooks around them.
        self._fingerprint = self._fingerprint or fingerprint(pl_module.state_dict())
        if logits.ndim > 2:
            self._tile_size = max(self._tile_size or 0, *logits.shape[-2:])
        loader = validation_loaders(trainer)[dataloader_idx]
        logits, target = without_padding(logits, target.to(logits.device), loader, batch_idx)
        try:
            self._histogram.update(logits, target)
            self._errors.update(logits, target)
        except BadValuesError as error:
            self._fault = str(error)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._record = None
        try:
            if trainer.strategy.reduce_boolean_decision(self._fault is not None, all=False):
                raise BadValuesError(self._fault or "Another rank met values that cannot be counted.")
            counts = filled_cells(self._histogram)
            errors = {name: float(value) for name, value in self._errors.compute().items()}
        except BadValuesError as error:
            self._go_without(error)
            # Logged all the same, or a monitor would miss its figure or read a stale one.
            figures = dict.fromkeys(_FIGURES, math.nan)
        else:
            self._fit(counts)
            figures = self._report(trainer, counts) | errors
        taken = names_logged_in_steps(trainer)
        for figure, value in figures.items():
            if (name := self.prefix + figure) in taken:
                warn(f"{name} stays the module's own. For the callback's too, pass it prefix='calibration/'.")
                continue
            # Every rank holds the same figures, which the maximum leaves as they are.
            logged = torch.tensor(value, dtype=torch.float32, device=pl_module.device)
            pl_module.log(name, logged, prog_bar=figure == "iou", sync_dist=True, reduce_fx="max")

    def _fit(self, counts: LogitCounts) -> None:
        try:
            record = fit_record(
                counts,
                fingerprint=self._fingerprint,
                tta="none",
                tile_size=self._tile_size,
                gsd=None if self.gsd is None else float(self.gsd),
                method=str(self.method),
            )
            self._record = replace(record, channels=self._channels)
        except Exception as error:  # No failure of the fit is worth the training run.
            self._go_without(error)

    def _go_without(self, error: Exception) -> None:
        self._none_because = f"the last validation could not be calibrated ({str(error).rstrip('.')})"
        warn(f"This validation gives no calibration. {error}")

    def _report(self, trainer: Trainer, counts: LogitCounts) -> dict[str, float]:
        """Draw the diagrams, and return the figures. Without a record they are the raw ones, at 0.5."""
        scores = {"raw": score(counts)}
        temperature, threshold = 1.0, 0.5
        if record := self._record:
            temperature, threshold = record.temperature, record.methods[self.method].thresholds[BEST]
            counts = counts.scaled(record.scaling(self.method))
            scores[self.method] = score(counts)
        best, *grid = points(counts, [threshold, *GRID])
        if trainer.is_global_zero and trainer.loggers:
            title = f"Epoch {trainer.current_epoch}: T = {temperature:.3f}, τ = {threshold:.3f}"
            log_figure(trainer, f"{self.prefix}reliability", reliability_diagram(scores, title))
            log_figure(trainer, f"{self.prefix}thresholds", threshold_curves(grid, best, title))
        raw, calibrated = scores["raw"], scores.get(self.method, scores["raw"])
        return {
            **{name: getattr(raw, name) for name in _SCORES},
            **{f"{name}_calibrated": getattr(calibrated, name) for name in _SCORES},
            "temperature": temperature,
            "threshold": threshold,
            "iou": best.iou,
        }

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._record is None:
            store_records(checkpoint, [], none_because=self._none_because)
            return
        # Weight averaging puts its weights into the checkpoint in this same hook, and may come after us.
        saved = checkpoint["state_dict"]
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        for later in callbacks[callbacks.index(self) + 1 :]:
            if isinstance(later, WeightAveraging) and (average := getattr(later, "_average_model", None)):
                saved = average.module.state_dict()
        if self._record.fingerprint == fingerprint(saved):
            store_records(checkpoint, [self._record])
        else:
            store_records(checkpoint, [], none_because="its weights are not those of the last validation")

    def state_dict(self) -> dict[str, Any]:
        return {"record": self._record and self._record.to_dict(), "none_because": self._none_because}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._record = state_dict["record"] and CalibrationRecord.from_dict(state_dict["record"])
        self._none_because = state_dict["none_because"]
