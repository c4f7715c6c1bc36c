"""The training loss."""

from segmentation_models_pytorch.losses import FocalLoss, LovaszLoss
from torch import Tensor, nn

# A background pixel with this logit adds nothing to either loss, and sorts last among Lovász's errors.
_CERTAIN_BACKGROUND = -1e4


class FocalLovaszLoss(nn.Module):
    """A weighted sum of focal loss and Lovász hinge loss, over all pixels that are not ``ignore_index``."""

    def __init__(self, ignore_index: int, gamma: float, focal_weight: float, lovasz_weight: float) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.focal_weight, self.lovasz_weight = focal_weight, lovasz_weight
        self.focal = FocalLoss("binary", gamma=gamma, reduction="sum")
        self.lovasz = LovaszLoss("binary")

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        # Ignored pixels are neutralized, not removed: MPS keeps a compiled graph for every new shape.
        ignored = target.reshape(-1) == self.ignore_index
        logits = logits.reshape(-1).float().masked_fill(ignored, _CERTAIN_BACKGROUND)
        target = target.reshape(-1).float().masked_fill(ignored, 0)
        focal = self.focal(logits, target) / (~ignored).sum().clamp(min=1)
        lovasz = self.lovasz(logits, target)
        return self.focal_weight * focal + self.lovasz_weight * lovasz
