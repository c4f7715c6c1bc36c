"""Where, and in what precision, the network runs."""

import ctypes
import platform

import torch

from pvlight.errors import InputError, check_choice

PRECISIONS = {"auto": torch.float32, "32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def choose_device(name: str) -> torch.device:
    """The named device; for ``auto``, the first there is of CUDA, MPS and the CPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    check_choice("--device", name, ["auto", *present])
    available = [kind for kind in present if present[kind]]
    if name == "auto":
        return torch.device(available[0])
    if name not in available:
        raise InputError(f"The device {name} is not available here. Use --device {' or '.join(available)}.")
    return torch.device(name)


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels last predicted 1.6 and trained 1.3 times as fast with AVX-512, and no slower with AVX2."""
    return torch.channels_last if device.type == "cpu" else torch.preserve_format


def keep_freed_memory() -> None:
    """glibc returns every large tensor to the system, and faulting it in again took a sixth of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**26)


def choose_dtype(precision: str, fastest_on: torch.device | None = None) -> torch.dtype:
    """``auto`` is float32, or half precision where ``fastest_on`` does that natively.

    Emulated, it is several times slower than float32.
    """
    check_choice("--precision", precision, PRECISIONS)
    if precision == "auto" and fastest_on and fastest_on.type == "cuda":
        generation = torch.cuda.get_device_capability(fastest_on)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32
    if (
        precision == "auto"
        and fastest_on
        and fastest_on.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
    ):
        return torch.bfloat16
    return PRECISIONS[precision]
