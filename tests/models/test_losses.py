import numpy as np
import pytest
import torch

from pvlight.models.losses import FocalLovaszLoss
from tests.helpers import drawn


def test_the_loss_is_focal_plus_lovasz():
    # One PV pixel at logit 0: focal is (1 - ½)² ln 2, and the hinge is 1 at a Jaccard loss of 1.
    loss = FocalLovaszLoss(255, gamma=2, focal_weight=1, lovasz_weight=3)
    assert loss(torch.zeros(1, 1, 1, 1), torch.ones(1, 1, 1)) == pytest.approx(np.log(2) / 4 + 3)


def test_ignored_pixels_have_no_part_in_the_loss():
    loss, (logits, target) = FocalLovaszLoss(255, 2, 1, 1), drawn((2, 8, 8))
    logits, target[1] = logits[:, None].requires_grad_(), 255
    total = loss(logits, target)
    total.backward()
    assert total == loss(logits[:1], target[:1])
    assert logits.grad[0].any()
    assert not logits.grad[1].any()
    assert loss(logits[1:], target[1:]) == 0
