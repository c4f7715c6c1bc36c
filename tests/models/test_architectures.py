import pytest
import segmentation_models_pytorch as smp
import torch

from pvlight.checkpoints.card import NETWORKS, Architecture
from pvlight.checkpoints.torch_file import network_weights
from pvlight.models.segmenter import Segmenter, folded, segmenter_with
from tests.helpers import IMAGENET


def test_all_of_smps_architectures_are_offered():
    assert sorted(NETWORKS) == sorted(smp.MODEL_ARCHITECTURES_MAPPING)


@pytest.mark.parametrize("name", NETWORKS)
def test_each_one_trains_on_an_odd_size_and_is_rebuilt_from_its_checkpoint(name):
    encoder = "tu-test_vit" if name == "dpt" else "tu-resnet10t"
    architecture, images = Architecture(name, encoder, 16, [1, 2, 3], **IMAGENET), torch.rand(2, 3, 33, 40)
    segmenter = Segmenter(architecture)
    assert segmenter(images).shape == (2, 1, 33, 40)
    rebuilt = segmenter_with(architecture, network_weights({"state_dict": segmenter.state_dict()}))
    with torch.no_grad():
        torch.testing.assert_close(folded(rebuilt)(images), segmenter.eval()(images), rtol=1e-3, atol=1e-3)
