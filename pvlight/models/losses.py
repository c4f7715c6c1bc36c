"""The training loss."""

from segmentation_models_pytorch.losses import FocalLoss, LovaszLoss
from torch import Tensor, nn


class FocalLovaszLoss(nn.Module):
    """A weighted sum of focal loss and Lovász hinge loss, over all pixels that are not ``ignore_index``."""

    def __init__(self, ignore_index: int, gamma: float, focal_weight: float, lovasz_weight: float) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.focal_weight, self.lovasz_weight = focal_weight, lovasz_weight
        self.focal = FocalLoss("binary", gamma=gamma)
        self.lovasz = LovaszLoss("binary")

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        counted = target.reshape(-1) != self.ignore_index
        logits, target = logits.reshape(-1)[counted].float(), target.reshape(-1)[counted].float()
        if not target.numel():  # The mean over no pixels would be NaN.
            return logits.sum()
        focal, lovasz = self.focal(logits, target), self.lovasz(logits, target)
        return self.focal_weight * focal + self.lovasz_weight * lovasz
