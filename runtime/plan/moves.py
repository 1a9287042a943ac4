"""How one chunk gets at one storage."""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from runtime.access.boxes import Box, Region, cover, hull, span, total_bytes
from runtime.access.grid import Chunk
from runtime.plan.layout import Layout
from runtime.plan.validity import length

_ALIGN = 128  # of the widest vector
_MOST_GAPS = 1.02


class Mode(Enum):
    IN_PLACE = "in place"
    KEEP = "keep"  # in the device's lasting copy of the whole array
    COPY = "proven ranges"
    MERGE = "merge"  # copy back only what differs from a snapshot
    COMBINE = "combine"  # start from the atomic operation's identity and fold the result in


class Limits(NamedTuple):
    """What a plan must know of a device."""

    memory_bytes: int
    largest_allocation: int
    in_place: frozenset[int]  # the storages that it can use where they are
    lanes: int  # pieces that it can have under way at once
    keepable: frozenset[int] = frozenset()  # those that it has room to keep whole copies of
    reused: frozenset[int] = frozenset()  # worth keeping even if that means copying gaps
    present: frozenset[int] = frozenset()  # need no upload if kept
    homeward: frozenset[int] = frozenset()  # need a download even if kept


class Move(NamedTuple):
    storage: int
    mode: Mode
    held: Box  # the bytes that the device's memory object stands for
    upload: Region = ()
    download: Region = ()

    @property
    def traffic(self) -> int:
        return total_bytes(self.upload) + total_bytes(self.download)


@lru_cache(maxsize=1024)
def allocation(nbytes: int) -> int:
    """Device buffers come in eight sizes to each doubling, so that they can be reused."""
    step = max(_ALIGN, 1 << max(0, nbytes.bit_length() - 4))
    return max(1, -(-nbytes // step)) * step


def kept_storages(layout: Layout, chunk: Chunk, limits: Limits) -> frozenset[int]:
    """Those of the keepable storages that the chunk does keep. The rest go through host memory."""

    def keeps(storage: int) -> bool:
        use, claim = layout.use(chunk)[storage], layout.claims(chunk)[storage]
        dense = length(claim.needed) <= _MOST_GAPS * total_bytes(cover(use.read + use.changed))
        return (dense or storage in limits.reused) and layout.owns(chunk, storage)

    return frozenset(filter(keeps, limits.keepable))


def plan_move(layout: Layout, chunk: Chunk, storage: int, limits: Limits) -> Move:
    """All of `limits.keepable` are kept."""
    use, size = layout.use(chunk)[storage], layout.storage_bytes[storage]
    if storage in limits.keepable:
        upload = () if storage in limits.present else cover(use.read + use.changed)
        return Move(storage, Mode.KEEP, span(0, size), upload, use.written if storage in limits.homeward else ())
    if not (use.read or use.written):
        if storage in limits.in_place and 0 < size <= limits.largest_allocation:
            return Move(storage, Mode.IN_PLACE, span(0, size))
        return Move(storage, Mode.COPY, span(0, 0))
    outer = hull(use.read + use.written).aligned(use.unit)
    whole = chunk == layout.grid.whole
    # Holding a buffer from its first byte lets the untouched source run.
    constant = any(
        layout.summary.params[b.param].kind == "constant" for b in layout.bindings.values() if b.storage == storage
    )
    from_start = whole or constant or not layout.edits.chunk_source
    aligned = outer.aligned(_ALIGN)
    held = span(0 if from_start else aligned.start, min(size, aligned.stop))
    if use.atomic and not whole:
        cells = tuple(outer.aligned(use.atomic.width).clipped(0, size - size % use.atomic.width))
        return Move(storage, Mode.COMBINE, held, cells, cells)
    if storage in limits.in_place:
        return Move(storage, Mode.IN_PLACE, span(0, size) if size <= limits.largest_allocation else held)
    if layout.must_merge(chunk, storage):
        return Move(storage, Mode.MERGE, held, (outer,), (hull(use.written).aligned(use.unit),))
    return Move(storage, Mode.COPY, held, cover(use.read + use.changed), use.written)
