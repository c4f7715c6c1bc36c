import numpy as np
import pytest
import torch
from segmentation_models_pytorch.losses import FocalLoss, LovaszLoss

from pvlight.models.losses import CrossEntropyDiceLoss, FocalLovaszLoss
from tests.helpers import drawn

each_loss = pytest.mark.parametrize("loss", [FocalLovaszLoss(255, 2, 1, 1), CrossEntropyDiceLoss(255, 1)])


def test_the_loss_is_cross_entropy_plus_dice():
    # A PV pixel and a background pixel, both at ½: Dice's coefficient is 2 × ½ / (1 + 1).
    loss = CrossEntropyDiceLoss(255, dice_weight=3)
    assert loss(torch.zeros(1, 1, 1, 2), torch.tensor([[[1, 0]]])) == pytest.approx(np.log(2) + 3 / 2)


def test_the_loss_is_focal_plus_lovasz():
    # One PV pixel at logit 0: focal is (1 - ½)² ln 2, and the hinge is 1 at a Jaccard loss of 1.
    loss = FocalLovaszLoss(255, gamma=2, focal_weight=1, lovasz_weight=3)
    assert loss(torch.zeros(1, 1, 1, 1), torch.ones(1, 1, 1)) == pytest.approx(np.log(2) / 4 + 3)


@each_loss
def test_ignored_pixels_have_no_part_in_the_loss(loss):
    logits, target = drawn((2, 8, 8))
    logits, target[1] = logits[:, None].requires_grad_(), 255
    total = loss(logits, target)
    total.backward()
    assert total.item() == pytest.approx(loss(logits[:1], target[:1]).item(), rel=1e-6)
    assert logits.grad[0].any()
    assert not logits.grad[1].any()
    assert loss(logits[1:], target[1:]) == 0


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_it_has_the_value_and_the_gradient_of_smps_losses_on_the_labelled_pixels(gamma):
    logits, target = drawn((2, 16, 16))
    target[:, 3:9, 5:] = 255
    logits.requires_grad_()
    labelled = logits[target != 255], target[target != 255]
    expected = FocalLoss("binary", gamma=gamma)(*labelled) + LovaszLoss("binary")(*labelled)
    loss = FocalLovaszLoss(255, gamma, 1, 1)(logits[:, None], target.byte())
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))


@each_loss
def test_no_shape_depends_on_the_mask(loss):
    # A meta tensor has no values, so any operation whose shape depends on them fails.
    logits = torch.empty(2, 1, 8, 8, device="meta", requires_grad=True)
    loss(logits, torch.empty(2, 8, 8, dtype=torch.uint8, device="meta")).backward()
    assert logits.grad.shape == logits.shape
