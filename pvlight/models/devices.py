"""Where, and in what precision, the network runs."""

import torch

from pvlight.errors import InputError, check_choice

PRECISIONS = {"auto": torch.float32, "32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def choose_device(name: str) -> torch.device:
    """Return the named device. ``auto`` is the first of CUDA, MPS and the CPU that is present."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    check_choice("--device", name, ["auto", *present])
    available = [kind for kind in present if present[kind]]
    if name == "auto":
        return torch.device(available[0])
    if name not in available:
        raise InputError(f"The device {name} is not available here. Use --device {' or '.join(available)}.")
    return torch.device(name)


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
