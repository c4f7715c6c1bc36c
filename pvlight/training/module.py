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
from torch.optim import Adam, AdamW, Optimizer

from pvlight.checkpoints.card import ModelCard
from pvlight.models.segmenter import Segmenter
from pvlight.training.crops import CellSampler
from pvlight.training.run_folder import adapt_to_this_device

log = logging.getLogger(__name__)

_WARMUP_SHARE = 0.1


class SegmentationModule(LightningModule):
    """Trains a segmenter with a linear warm-up and a cosine decay of the learning rate.

    The decay ends at the last step or at the time limit, whichever comes first.

    Args:
        loss: Maps logits (N, 1, H, W) and uint8 masks (N, H, W) to a scalar.
        optimizer: The optimizer's class with all its arguments but the parameters.
        noted: Plain values to show in the loggers' tables of hyperparameters.
        sampler: The crop sampler, which is told after each step where the false positives were.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        card: ModelCard,
        loss: nn.Module,
        optimizer: partial[Optimizer],
        noted: dict[str, Any],
        sampler: CellSampler,
    ) -> None:
        super().__init__()
        self.save_hyperparameters({"optimizer": optimizer.func.__name__, **noted})
        self.segmenter, self.card, self.loss, self.sampler = segmenter, card, loss, sampler
        self.new_optimizer = optimizer

    def forward(self, images: Tensor) -> Tensor:
        return self.segmenter(images)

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
        can_fuse = self.new_optimizer.func in (Adam, AdamW) and not self.trainer.gradient_clip_val
        is_open = not {"fused", "foreach"} & self.new_optimizer.keywords.keys()
        kernel = {"fused": True} if can_fuse and is_open and self.device.type == "cpu" else {}
        optimizer = self.new_optimizer(self.parameters(), **kernel)
        optimizer.register_load_state_dict_pre_hook(adapt_to_this_device)
        steps = max(1, self.trainer.estimated_stepping_batches)

        def factor(step: int) -> float:
            progress = max(step / steps, self._share_of_time())
            return min(1, (progress + 1 / steps) / _WARMUP_SHARE) * (1 + math.cos(math.pi * progress)) / 2

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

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
