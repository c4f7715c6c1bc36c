"""The training losses."""

from segmentation_models_pytorch.losses import DiceLoss, FocalLoss, LovaszLoss
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

# A background pixel with this logit adds nothing to any of the losses, and sorts last among Lovász's errors.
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
        logits, target, count = _neutralize_ignored(logits, target, self.ignore_index)
        focal = self.focal(logits, target) / count
        lovasz = self.lovasz(logits, target)
        return self.focal_weight * focal + self.lovasz_weight * lovasz


class CrossEntropyDiceLoss(nn.Module):
    """The sum of cross-entropy and a weighted Dice loss, over all pixels that are not ``ignore_index``."""

    def __init__(self, ignore_index: int, dice_weight: float) -> None:
        super().__init__()
        self.ignore_index, self.dice_weight = ignore_index, dice_weight
        self.dice = DiceLoss("binary")

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits, target, count = _neutralize_ignored(logits, target, self.ignore_index)
        cross_entropy = binary_cross_entropy_with_logits(logits, target, reduction="sum") / count
        return cross_entropy + self.dice_weight * self.dice(logits[None], target[None])


def _neutralize_ignored(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return flat logits and targets in which ignored pixels are certain background, and the others' number.

    Ignored pixels are not removed, because MPS keeps a compiled graph for every new shape.
    """
    ignored = target.reshape(-1) == ignore_index
    logits = logits.reshape(-1).float().masked_fill(ignored, _CERTAIN_BACKGROUND)
    target = target.reshape(-1).float().masked_fill(ignored, 0)
    return logits, target, (~ignored).sum().clamp(min=1)
