"""The LightningModule that trains the segmenter."""

import logging
import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Adam, AdamW

from pvlight.checkpoints.card import ModelCard
from pvlight.models.segmenter import Segmenter
from pvlight.training.crops import CellSampler
from pvlight.training.run_folder import adapt_to_this_device, forget_folders, restore_folders

log = logging.getLogger(__name__)

_WARMUP_SHARE = 0.1
# A new batch norm is not frozen sooner. By then under 1% of its statistics are their initial values.
_SETTLED_BATCHES = 50


class SegmentationModule(LightningModule):
    """Trains a segmenter with a linear warm-up and a cosine decay of the learning rate.

    The decay ends at the last step or at the time limit, whichever comes first.

    Batch norms are frozen early in the run. While they use each batch's own statistics, they scale down
    whatever a crop provokes, so the loss never sees activations that grow from layer to layer. Prediction
    uses fixed statistics, under which the same network can take a whole meadow for PV. Once the statistics
    are fixed in training too, the loss is that of the network that will predict.

    Args:
        loss: Maps logits (N, 1, H, W) and uint8 masks (N, H, W) to a scalar.
        optimizer: The optimizer's class with all its arguments but the parameters.
        noted: Plain values to show in the loggers' tables of hyperparameters.
        sampler: The crop sampler, which is told after each step where the false positives were.
        encoder_lr_factor: The encoder's learning rate, as a share of the optimizer's.
        freeze_norms_after: The share of the run after which the batch norms keep their statistics.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        card: ModelCard,
        loss: nn.Module,
        optimizer: partial[Any],
        noted: dict[str, Any],
        sampler: CellSampler,
        encoder_lr_factor: float,
        freeze_norms_after: float,
    ) -> None:
        super().__init__()
        self.save_hyperparameters({"optimizer": optimizer.func.__name__, **noted})
        self.segmenter, self.card, self.loss, self.sampler = segmenter, card, loss, sampler
        self.new_optimizer = optimizer
        self._steps = 1.0
        self.encoder_lr_factor, self.freeze_norms_after = encoder_lr_factor, freeze_norms_after

    def forward(self, images: Tensor) -> Tensor:
        return self.segmenter(images)

    def on_train_batch_start(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        if self._progress(self.global_step) < self.freeze_norms_after:
            return
        for layer in self.segmenter.modules():
            if layer.training and (getattr(layer, "num_batches_tracked", None) or 0) >= _SETTLED_BATCHES:
                layer.eval()

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        logits = self(batch["image"])
        loss = self.loss(logits, batch["mask"])
        self.sampler.note(batch["cell"], ((logits[:, 0] > 0) & (batch["mask"] == 0)).sum(dim=(1, 2)))
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> dict[str, Tensor]:
        logits = self(batch["image"])
        self.log("val/loss", self.loss(logits, batch["mask"]), batch_size=len(logits), sync_dist=True)
        return {"logits": logits, "target": batch["mask"]}

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        # Fused Adam is faster on a CPU, but in mixed precision Lightning cannot clip its gradients.
        clips_in_half = self.trainer.gradient_clip_val and self.trainer.precision != "32-true"
        can_fuse = self.new_optimizer.func in (Adam, AdamW) and not clips_in_half
        is_open = not {"fused", "foreach"} & self.new_optimizer.keywords.keys()
        kernel = {"fused": True} if can_fuse and is_open and self.device.type == "cpu" else {}
        optimizer = self.new_optimizer(self._parameter_groups(), **kernel)
        optimizer.register_load_state_dict_pre_hook(adapt_to_this_device)
        self._steps = max(1, self.trainer.estimated_stepping_batches)

        def factor(step: int) -> float:
            progress = self._progress(step)
            return (
                min(1, (progress + 1 / self._steps) / _WARMUP_SHARE) * (1 + math.cos(math.pi * progress)) / 2
            )

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _parameter_groups(self) -> list[dict[str, Any]]:
        if self.encoder_lr_factor == 1:
            return [{"params": self.parameters()}]
        encoder = list(self.segmenter.network.encoder.parameters())
        in_encoder = set(encoder)
        others = [parameter for parameter in self.parameters() if parameter not in in_encoder]
        encoder_lr = self.encoder_lr_factor * self.new_optimizer.keywords["lr"]
        return [{"params": others}, {"params": encoder, "lr": encoder_lr}]

    def _progress(self, step: int) -> float:
        """Return the share of the run that is over, by its steps or by its time."""
        return max(step / self._steps, self._share_of_time())

    def _share_of_time(self) -> float:
        """Return the share of ``trainer.max_time`` that has elapsed. All ranks use the clock of rank 0."""
        for timer in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (left := timer.time_remaining()) is not None:
                elapsed = timer.time_elapsed()
                return self.trainer.strategy.broadcast(elapsed / (elapsed + left) if left > 0 else 1.0)
        return 0.0

    def on_train_end(self) -> None:
        if self._share_of_time() == 1:
            log.info("Training stopped at trainer.max_time. To train for longer, raise it or set it to null.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.card.store(checkpoint)
        forget_folders(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        restore_folders(checkpoint, self.trainer.checkpoint_callbacks)
