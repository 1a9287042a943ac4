"""PoCL's cache of built programs. PoCL trusts whatever it finds there, and aborts on a file that is cut short.

An entry is a folder `XX/HASH` with `program.bc`, and `KERNEL/VARIANT/KERNEL.so` for each way that a kernel has run.
"""

import atexit
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Callable
from functools import cache
from typing import BinaryIO

import platformdirs

from runtime.files import ignoring_io_errors

_STRING_TABLE = 23  # the id of the block that follows a module of bitcode


def _folder() -> str:
    return os.environ.get("POCL_CACHE_DIR") or os.path.join(platformdirs.user_cache_dir("pocl"), "kcache")


def give_pocl_a_cache() -> None:
    """It offers no device, or builds nothing, unless it can write there. It reads the setting once, on loading."""
    with ignoring_io_errors():
        os.makedirs(_folder(), exist_ok=True)
    if not os.access(_folder(), os.W_OK):
        os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


@cache
def drop_damaged(name: str) -> None:
    """Whatever a kernel of this name may be loaded from, since PoCL does not say which entry is a program's."""
    for entry in _checked_entries():
        if os.access(kernel := f"{entry}/{name}", os.F_OK):
            for variant in _subfolders(kernel, r"\d+-\d+-\d+.*"):
                _drop_unless(_is_whole_library, f"{variant}/{name}.so")


@cache  # later ones were written in this process's lifetime
def _checked_entries() -> list[str]:
    entries = [entry for group in _subfolders(_folder(), "[A-P]{2}") for entry in _subfolders(group, "[A-P]{30,}")]
    for entry in entries:
        _drop_unless(_is_whole_bitcode, f"{entry}/program.bc")
    return entries


def _subfolders(folder: str, pattern: str) -> list[str]:
    matches = re.compile(pattern).fullmatch
    with ignoring_io_errors(), os.scandir(folder) as listed:
        return [each.path for each in listed if matches(each.name) and each.is_dir(follow_symlinks=False)]
    return []


def _drop_unless(is_whole: Callable[[BinaryIO, int], bool], path: str) -> None:
    """PoCL renames its files into place, so none is seen half-written."""
    with ignoring_io_errors():
        with open(path, "rb", buffering=0) as file:
            whole = is_whole(file, os.fstat(file.fileno()).st_size)
        if not whole:
            os.unlink(path)


def _is_whole_library(file: BinaryIO, size: int) -> bool:
    """An ELF file ends with its table of sections."""
    header = file.read(64)
    if len(header) < 64 or not any(header[:4]):
        return False
    if not header.startswith(b"\x7fELF\x02\x01"):  # only 64 bits, little-endian, are judged further
        return header.startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ"))
    start, entry_bytes, count = struct.unpack_from("<Q10xHH", header, 40)
    if (end := start + entry_bytes * count) > size:
        return False
    file.seek(max(0, end - entry_bytes))
    return not count or any(file.read(entry_bytes))


def _is_whole_bitcode(file: BinaryIO, size: int) -> bool:
    """It is a row of blocks, each of which begins with its id and its length in words."""
    if (magic := file.read(4)) != b"BC\xc0\xde":
        return magic == b"\xde\xc0\x17\x0b"  # wrapped, as for Apple's targets, which is not judged
    end, ids = 4, set()
    while len(header := file.read(8)) == 8 and any(header):
        first, words = struct.unpack("<II", header)
        ids.add(first >> 2 & 0xFF)
        end = file.seek(4 * words, os.SEEK_CUR)
    return _STRING_TABLE in ids and size - 8 < end <= size
