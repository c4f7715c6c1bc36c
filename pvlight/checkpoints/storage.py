"""Reading and writing a file at a local path or at an fsspec URL, as Lightning's paths can be either."""

import os
import posixpath
from pathlib import Path
from typing import IO, Any

from pvlight.errors import InputError
from pvlight.files import PathLike, atomic_outputs


def is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def is_onnx(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".onnx")


def open_file(path: PathLike) -> IO[bytes]:
    """Open a checkpoint for reading, or say why that is not possible."""
    try:
        if is_url(path):
            filesystem, name = _locate(path)
            if filesystem.isfile(name):
                return filesystem.open(name, "rb")
        elif Path(path).is_file():
            return Path(path).open("rb")
    except (ImportError, ValueError) as error:  # fsspec does not know the protocol, or lacks its package.
        raise InputError(f"Cannot open {path}: {error}.") from error
    raise InputError(f"There is no checkpoint file {path}. Give the path of one, such as OUT/best.ckpt.")


def write_file(path: PathLike, content: bytes) -> None:
    """Write a file whole or not at all. An object store does so by itself."""
    if is_url(path):
        filesystem, name = _locate(path)
        filesystem.makedirs(posixpath.dirname(name), exist_ok=True)
        filesystem.pipe_file(name, content)
        return
    with atomic_outputs(Path(path).parent) as stage:
        (stage / Path(path).name).write_bytes(content)


def _locate(url: PathLike) -> tuple[Any, str]:
    from fsspec.core import url_to_fs  # It is slow to load, and few paths are URLs.

    return url_to_fs(url)
