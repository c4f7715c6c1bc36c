"""Where, and in what precision, the network runs."""

import re

import torch
from torch import nn

from pvlight.errors import InputError, check_choice, warn

PRECISIONS = {"auto": torch.float32, "32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def choose_device(name: str, network: nn.Module | None = None) -> torch.device:
    """Return the named device. ``auto`` is the first of CUDA, MPS and the CPU that can run ``network``."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    check_choice("--device", name, ["auto", *present])
    available = [kind for kind in present if present[kind]]
    if name not in ("auto", *available):
        raise InputError(f"The device {name} is not available here. Use --device {' or '.join(available)}.")
    for kind in available if name == "auto" else [name]:
        obstacle = _obstacle(kind, network)
        if obstacle is None:
            break
        if name != "auto":
            raise InputError(f"The device {kind} cannot be used: {obstacle}, or use --device cpu.")
        warn(f"The device {kind} is passed over: {obstacle}.")
    return torch.device(kind)


def _obstacle(kind: str, network: nn.Module | None) -> str | None:
    """Return why a device that is present would fail at the network's first step, and the cure."""
    if kind == "cuda":
        return _missing_kernels()
    if kind == "mps" and network is not None and any(map(_pools_to_a_grid, network.modules())):
        return (
            "MPS cannot pool to a grid that does not divide its input, as PSPNet and UPerNet do. "
            "To use it, train another architecture"
        )
    return None


def _missing_kernels() -> str | None:
    """Apply CUDA's rule: a binary (sm) serves the later GPUs of its generation, and PTX all later ones."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds:  # ROCm names its GPUs in another way.
        return None
    major, minor = torch.cuda.get_device_capability()
    for form, built_major, built_minor in builds:
        is_not_newer = (int(built_major), int(built_minor)) <= (major, minor)
        if is_not_newer and (form == "compute" or int(built_major) == major):
            return None
    return (
        f"torch {torch.__version__} has no kernels for this GPU, whose compute capability is "
        f"{major}.{minor}. To use it, install a build from pytorch.org that has them"
    )


def _pools_to_a_grid(layer: nn.Module) -> bool:
    return isinstance(layer, nn.AdaptiveAvgPool2d) and layer.output_size not in (1, (1, 1))


def count_gpus(name: str) -> int:
    return torch.cuda.device_count() if choose_device(name).type == "cuda" else 0


def memory_format(device: torch.device) -> torch.memory_format:
    """Return channels last for a CPU, where it predicts up to 1.6 and trains up to 1.3 times as fast."""
    return torch.channels_last if device.type == "cpu" else torch.preserve_format


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the type to compute in. ``auto`` is half precision only where ``device`` has it natively.

    Emulated half precision is several times slower than float32.
    """
    check_choice("--precision", precision, PRECISIONS)
    if precision == "auto" and device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32
    if precision == "auto" and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return PRECISIONS[precision]
