"""The pieces of a placement on their way through a device, and what they amount to if it fails."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyopencl as cl

from runtime.access.grid import Chunk
from runtime.devices.crew import Job
from runtime.devices.residence import Undo
from runtime.devices.transfers import Block
from runtime.engine.history import ChunkRecord
from runtime.plan.layout import Layout
from runtime.plan.stages import Piece, Stage
from runtime.plan.validity import merged, shared


@dataclass(slots=True)
class Flight:
    """A piece on its way through the device."""

    piece: Piece
    uploads: list[Block] = field(default_factory=list)
    downloads: list[Block] = field(default_factory=list)
    buffers: dict[int, cl.Buffer] = field(default_factory=dict)
    pooled: list[cl.Buffer] = field(default_factory=list)
    args: list[Any] = field(default_factory=list)
    events: dict[str, list[cl.Event]] = field(default_factory=lambda: {"write": [], "kernel": [], "read": []})
    emptying: list[Job] = field(default_factory=list)
    bytes_in: int = 0
    bytes_out: int = 0
    start_s: float = 0
    queued_s: float = 0
    end_s: float = 0
    record: ChunkRecord | None = None
    reached_host: set[int] = field(default_factory=set)  # the data that it may have begun to write there

    def is_self_contained(self, layout: Layout, shared: Collection[int]) -> bool:
        """Whether its own downloads take all that it writes to host memory."""
        written = {storage for storage, claim in layout.claims(self.piece.chunk).items() if claim.written}
        return written <= self.reached_host and written.isdisjoint(shared)


class Stock(NamedTuple):
    records: list[ChunkRecord]  # of the pieces that are done for good
    left: list[Chunk]  # to be done again
    torn: bool = False  # what those would need is half written


def take_stock(
    layout: Layout, chunk: Chunk, stages: Sequence[Stage], flights: Sequence[Flight], undos: Mapping[int, Undo]
) -> Stock:
    """Also tells the undos what has become of host memory."""
    common = {move.storage for stage in stages for move in stage.shared}
    launched = [flight for flight in flights if flight.events["kernel"]]
    done = {
        each.piece.chunk: each.record for each in launched if each.record and each.is_self_contained(layout, common)
    }
    left = [p.chunk for stage in stages for p in stage.pieces if p.chunk not in done] if done else [chunk]
    needed_torn = False
    for index, undo in undos.items():
        undo.launched = bool(launched)
        if index not in layout.storage_bytes:  # an image
            undo.torn = undo.written if any(flight.reached_host for flight in launched) else ()
            needed_torn |= bool(undo.torn)
            continue
        undo.landed = merged(each for part in done for each in layout.use(part)[index].gapless)
        torn = [each.piece.chunk for each in launched if index in each.reached_host and each.piece.chunk not in done]
        undo.torn = merged(
            each for part in torn for each in layout.claims(chunk if index in common else part)[index].written
        )
        needed_torn |= any(shared(undo.torn, layout.claims(part)[index].needed) for part in left)
    return Stock(list(done.values()), left, needed_torn)
