"""Exchanging plain values between the processes of a distributed run."""

from typing import Any, TypeVar

from torch import distributed

T = TypeVar("T")


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def own_rank() -> int:
    return distributed.get_rank() if _is_distributed() else 0


def from_all_ranks(value: T) -> list[T]:
    """Return the ``value`` of each rank, in the order of the ranks. Every rank must call this."""
    if not _is_distributed():
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
