"""The latest kernels to be built or started, in memory that a forked parent can still read after a crash."""

import mmap
from collections import deque

_page = mmap.mmap(-1, mmap.PAGESIZE)
_latest = deque[str](maxlen=3)


def leave(doing: str, kernel: str, device: str) -> None:
    if (crumb := f"{doing} {kernel[:200]} on {device}") not in _latest:
        _latest.append(crumb)
        text = ", then ".join(_latest.copy()).encode() + b"\0"
        _page[: len(text)] = text


def read() -> str:
    return _page[:].partition(b"\0")[0].decode(errors="replace")
