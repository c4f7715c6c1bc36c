"""The LightningModule that trains the segmenter."""

import logging
import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn

from pvlight.checkpoints.card import ModelCard
from pvlight.data.sampling import CellSampler
from pvlight.models.segmenter import Segmenter

log = logging.getLogger(__name__)

_WARMUP_SHARE = 0.1


class SegmentationModule(LightningModule):
    """Trains a segmenter with AdamW, a linear warm-up and a cosine decay.

    The decay ends at the last step or at the time limit, whichever comes first.

    Args:
        noted: Further plain values to show in the loggers' tables of hyperparameters.
        sampler: The crop sampler, which is told after each step where the false positives were.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        card: ModelCard,
        loss: nn.Module,
        learning_rate: float,
        weight_decay: float,
        noted: dict[str, Any],
        sampler: CellSampler,
    ) -> None:
        super().__init__()
        self.save_hyperparameters({"learning_rate": learning_rate, "weight_decay": weight_decay, **noted})
        self.segmenter, self.card, self.loss, self.sampler = segmenter, card, loss, sampler
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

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
        optimizer = torch.optim.AdamW(
            self.parameters(),
            self.learning_rate,
            weight_decay=self.weight_decay,
            # In mixed precision, Lightning cannot clip the gradients of a fused optimizer.
            fused=(self.device.type == "cpu" and not self.trainer.gradient_clip_val) or None,
        )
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
