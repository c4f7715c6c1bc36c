import torch
from torch import nn

from pvlight.models.segmenter import Segmenter, folded
from tests.helpers import RESNET18


def test_the_segmenter_takes_any_size():
    assert Segmenter(RESNET18).eval()(torch.rand(1, 3, 45, 70)).shape == (1, 1, 45, 70)


def with_learnt_norms(network):
    for _ in range(3):
        network.train()(torch.rand(2, 3, 64, 64))
    return network.eval()


def test_folding_removes_every_batch_norm_of_a_copy_and_keeps_the_logits():
    network, images = with_learnt_norms(Segmenter(RESNET18)), torch.rand(1, 3, 48, 80)
    fast = folded(network)
    norms = [sum(isinstance(one, nn.BatchNorm2d) for one in net.modules()) for net in (network, fast)]
    assert norms == [29, 0]
    assert torch.allclose(fast(images), network(images), atol=1e-4)


def test_a_norm_that_does_not_follow_its_neighbour_is_not_folded():
    class Backwards(nn.Sequential):
        def forward(self, images):
            return self[0](self[1](images))

    network = with_learnt_norms(Backwards(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)))
    images = torch.rand(1, 3, 8, 8)
    assert torch.equal(folded(network)(images), network(images))
