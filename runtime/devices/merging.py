"""Joins a chunk's results with other chunks' where their ranges cannot be told apart."""

import threading

import numpy as np

from runtime.access.boxes import Box
from runtime.access.summary import Access
from runtime.devices.copies import Bytes
from runtime.devices.transfers import Handler

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_folding = threading.Lock()


def merge(host: Bytes, region: Box, unit: int) -> tuple[Handler, Handler]:
    """Upload from a snapshot, then copy back only the units that differ from it.

    Other chunks may write to `host` meanwhile. In a race-free kernel they write other units, which
    this chunk neither reads nor changes, so it does not matter when the snapshot is taken.
    """
    snapshot = np.empty(region.width, np.uint8)

    def before(block: Box) -> Bytes:
        return snapshot[block.start - region.start : block.stop - region.start]

    def send(block: Box, packed: Bytes) -> None:
        packed[:] = host[block.start : block.stop]
        before(block)[:] = packed

    def receive(block: Box, packed: Bytes) -> None:
        after = packed.view(f"u{unit}")
        np.copyto(
            host[block.start : block.stop].view(after.dtype), after, where=after != before(block).view(after.dtype)
        )

    return send, receive


def combine(host: Bytes, atomic: Access) -> tuple[Handler, Handler]:
    """Upload the operation's identity, then fold the chunk's partial result into the array."""
    limits = np.iinfo(atomic.dtype)
    identity = {"min": limits.max, "max": limits.min, "and": limits.min + limits.max}.get(atomic.kind, 0)

    def send(block: Box, packed: Bytes) -> None:
        packed.view(atomic.dtype).fill(identity)

    def receive(block: Box, packed: Bytes) -> None:
        total = host[block.start : block.stop].view(atomic.dtype)
        with _folding:
            _UFUNCS[atomic.kind](total, packed.view(atomic.dtype), out=total)

    return send, receive
