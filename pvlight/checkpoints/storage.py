"""Reading and writing a file at a local path or at an fsspec URL, as Lightning's paths can be either."""

import os
import posixpath
from pathlib import Path
from typing import IO

from fsspec.core import url_to_fs

from pvlight.errors import InputError
from pvlight.files import PathLike, atomic_outputs


def is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def open_file(path: PathLike) -> IO[bytes]:
    """Open a checkpoint for reading, or say why that is not possible."""
    try:
        if is_url(path):
            filesystem, name = url_to_fs(path)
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
        filesystem, name = url_to_fs(path)
        filesystem.makedirs(posixpath.dirname(name), exist_ok=True)
        filesystem.pipe_file(name, content)
        return
    with atomic_outputs(Path(path).parent) as stage:
        (stage / Path(path).name).write_bytes(content)
