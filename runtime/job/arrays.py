"""Reads the files that hold a buffer's array: .npy, .npz and raw bytes. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError

Shape = tuple[int, ...]

# Never taken for raw bytes, even if the size happens to fit.
_OTHER_FORMATS = {
    "text": ".csv .tsv .txt .json .mtx",
    "a spreadsheet": ".xls .xlsx .ods",
    "an image": ".png .jpg .jpeg .bmp .gif .tif .tiff .pgm .ppm",
    "an archive": ".zip .gz .bz2 .xz .tar",
    "in another program's format": ".mat .h5 .hdf5 .nc .fits .wav .parquet .pkl .pickle .pt .pth .safetensors",
}


def open_npy(path: Path) -> NDArray[Any]:
    """Mapped, not read."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a complete .npy file of plain numbers: {error}") from None


def stored_layout(path: Path, dtype: np.dtype[Any] | None, shape: Shape | None) -> tuple[np.dtype[Any], Shape]:
    """The dtype and the shape of the file's array, which is not read. Only raw bytes go by those that are given."""
    if (kind := _format(path)) == "npy":
        stored = open_npy(path)
        return stored.dtype, stored.shape
    if kind == "npz":
        with _only_member(path) as member:
            first = np.lib.format.read_magic(member) == (1, 0)
            found = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(member)
            if found[2].hasobject:
                raise ValueError("it holds Python objects")
            return found[2], found[0]
    if dtype is None or shape is None:
        raise InputError(
            f"{path} is neither .npy nor .npz; if it is raw bytes, give its `dtype` and `shape`, "
            "or else save its array with numpy.save"
        )
    if (size := path.stat().st_size) != (needed := math.prod(shape) * dtype.itemsize):
        raise InputError(
            f"{path} has {size:,} bytes, but raw {dtype} of shape {list(shape)} takes {needed:,}; "
            "correct `dtype` or `shape`, or save its array with numpy.save"
        )
    return dtype, shape


def open_array(path: Path, dtype: np.dtype[Any], shape: Shape) -> NDArray[Any]:
    """Of a file whose layout is known. It is mapped, unless it is in an archive."""
    if (kind := _format(path)) == "npy":
        return open_npy(path)
    if kind == "npz":
        with _only_member(path) as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    stored_layout(path, dtype, shape)  # it may have changed since the job was loaded
    return np.memmap(path, dtype, "r", shape=shape) if all(shape) else np.empty(shape, dtype)


def _format(path: Path) -> Literal["npy", "npz", "raw"]:
    try:
        with path.open("rb") as file:
            start = file.read(len(np.lib.format.MAGIC_PREFIX))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if start == np.lib.format.MAGIC_PREFIX or (suffix := path.suffix.lower()) == ".npy":
        return "npy"
    for what, suffixes in _OTHER_FORMATS.items():
        if suffix in suffixes.split():
            reader = ", as with numpy.loadtxt," if what == "text" else ""
            raise InputError(
                f"{path} is {what}, and a buffer's file is .npy, .npz or raw bytes; "
                f"read it in Python{reader} and save the array with numpy.save"
            )
    return "npz" if suffix == ".npz" else "raw"


@contextmanager
def _only_member(path: Path) -> Iterator[IO[bytes]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if len(names := archive.namelist()) == 1:
                with archive.open(names[0]) as member:
                    yield member
                return
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a complete .npz file of plain numbers: {error}") from None
    listed = ", ".join(name.removesuffix(".npy") for name in names[:8]) or "none"
    raise InputError(f"{path} must hold one array, but has {len(names)} ({listed}); save each with numpy.save")
