import pytest
import torch

from pvlight import InputError, PvlightWarning
from pvlight.checkpoints.card import Architecture
from pvlight.inference.torch_backend import TorchNetwork
from pvlight.models.devices import choose_device, choose_dtype
from pvlight.models.segmenter import Segmenter
from tests.helpers import IMAGENET


@pytest.mark.parametrize(("cuda", "mps", "expected"), [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_auto_prefers_cuda_then_mps(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    assert choose_device("auto").type == expected


@pytest.mark.parametrize(
    ("capability", "builds", "runs"),
    [
        ((6, 1), ["sm_75", "sm_80", "sm_120", "compute_120"], False),
        ((12, 0), ["sm_50", "sm_86", "sm_90"], False),
        ((8, 0), ["sm_75", "sm_86"], False),
        ((8, 9), ["sm_75", "sm_86", "sm_90"], True),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 0), ["sm_100a"], True),
        ((11, 0), ["gfx1100"], True),
    ],
)
def test_a_gpu_without_kernels_is_passed_over_or_refused(monkeypatch, capability, builds, runs):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    if runs:
        assert choose_device("auto").type == "cuda"
        return
    reason = "no kernels .* {}.{}".format(*capability)
    with pytest.warns(PvlightWarning, match=reason):
        assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match=reason):
        choose_device("cuda")


@pytest.mark.parametrize("name", ["pspnet", "upernet"])
def test_mps_is_passed_over_for_a_network_that_pools_to_a_grid(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    network = Segmenter(Architecture(name, "tu-test_resnet", 16, [1, 2, 3], **IMAGENET))
    with pytest.warns(PvlightWarning, match="mps is passed over: .*PSPNet"):
        assert TorchNetwork(network).start("auto", "32").device == "cpu"
    assert choose_device("auto", torch.nn.AdaptiveAvgPool2d(1)).type == "mps"


@pytest.mark.parametrize(
    ("device", "hardware", "expected"),
    [
        ("cpu", True, torch.bfloat16),
        ("cpu", False, torch.float32),
        ("cuda", (9, 0), torch.bfloat16),
        ("cuda", (7, 5), torch.float16),
        ("cuda", (6, 1), torch.float32),
        ("mps", True, torch.float32),
    ],
)
def test_auto_takes_half_precision_only_where_it_is_native(monkeypatch, device, hardware, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: hardware)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: hardware)
    assert choose_dtype("auto", torch.device(device)) == expected
    assert choose_dtype("32", torch.device(device)) == torch.float32
