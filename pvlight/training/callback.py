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
_METRICS = (*_SCORES, *(f"{name}_calibrated" for name in _SCORES), "temperature", "threshold", "iou")


class CalibrationCallback(Callback):
    """A Lightning callback that calibrates a binary network after each validation.

    It counts the validation logits, measures their calibration, and fits the temperature T* and the threshold
    τ*. T* minimizes the negative log-likelihood of σ(z / T), and τ* maximizes the IoU of the calibrated
    probabilities. The fit is stored in each checkpoint that holds exactly the validated weights, and
    `load_calibration` reads it from there.

    The callback logs `val/ece`, `val/mce`, `val/nll` and `val/brier`, each also with the suffix
    `_calibrated`, as well as `val/temperature`, `val/threshold` and `val/iou`.

    The target has one label per pixel or sample, in a shape such as (N, H, W) or (N,). The logits have the
    same shape, or an additional channel axis of length 1 or 2.

    Args:
        logits_key: The key of the logits in the dict that `validation_step` returns.
        target_key: The key of the labels, 0 and 1, in that dict.
        ignore_index: A label whose pixels are not counted.
        method: The scaler to use: `temperature`, `platt` or `isotonic`. All three are fitted and stored.
        extract: A function `(module, outputs, batch) -> (logits, target)` that replaces the two keys.
        dataloader_idx: The validation loader to calibrate on, if there are several.
        gsd: The resolution of the validation images in metres per pixel, to be stored in the record.
        prefix: The prefix of the logged names. Change it if your module logs its own `val/iou`.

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
        """The key of the saved state. A resumed run restores the record only if these settings match."""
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
        prepare_tensorboard(trainer, hyperparameters, self.prefix, _SCORES, _METRICS)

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
        # These checks also run in the sanity check, so that a wrong setup fails before the first epoch.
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
        # Fingerprint here, because weight averaging swaps the weights in the hooks around the batches.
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
                raise BadValuesError(self._fault or "Another rank found values that cannot be counted.")
            counts = filled_cells(self._histogram)
            errors = {name: float(value) for name, value in self._errors.compute().items()}
        except BadValuesError as error:
            self._skip_calibration(error)
            # Log NaN, since a monitor would otherwise find no value or a stale one.
            metrics = dict.fromkeys(_METRICS, math.nan)
        else:
            self._fit(counts)
            metrics = self._report(trainer, counts) | errors
        taken = names_logged_in_steps(trainer)
        for metric, value in metrics.items():
            if (name := self.prefix + metric) in taken:
                warn(
                    f"The module logs {name}, so the callback skips it. For both, set prefix='calibration/'."
                )
                continue
            # All ranks hold the same values, so reducing by the maximum does not change them.
            logged = torch.tensor(value, dtype=torch.float32, device=pl_module.device)
            pl_module.log(name, logged, prog_bar=metric == "iou", sync_dist=True, reduce_fx="max")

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
        except Exception as error:  # A failed fit must not end the training run.
            self._skip_calibration(error)

    def _skip_calibration(self, error: Exception) -> None:
        self._none_because = f"the last validation could not be calibrated ({str(error).rstrip('.')})"
        warn(f"This validation could not be calibrated. {error}")

    def _report(self, trainer: Trainer, counts: LogitCounts) -> dict[str, float]:
        """Log the diagrams and return the metrics. Without a record, these use raw probabilities and 0.5."""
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
        # Weight averaging writes its weights to the checkpoint in this same hook, and may run later.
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
