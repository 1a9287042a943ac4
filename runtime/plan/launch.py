"""A kernel with its arguments, checked and ready to run."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from msgspec import Struct
from numpy.typing import NDArray

from runtime.access.source import Source
from runtime.access.summary import Param
from runtime.plan.layout import Layout
from runtime.plan.stages import Piece, Stage


@dataclass(frozen=True)
class LocalMemory:
    """The argument for a `__local` pointer."""

    size: int  # in bytes


@dataclass(frozen=True)
class Sampler:
    """The argument for a `sampler_t`."""

    normalized: bool = False
    addressing: Literal["none", "clamp", "clamp_to_edge", "repeat", "mirrored_repeat"] = "clamp_to_edge"
    filter: Literal["nearest", "linear"] = "nearest"


class Extent(NamedTuple):
    """Where an array argument lies in host memory."""

    param: int
    address: int
    nbytes: int


# Bytes for a value, an array for a buffer or an image, None for a null pointer.
Argument: TypeAlias = bytes | LocalMemory | Sampler | NDArray[Any] | None


class Launch(Struct, frozen=True, eq=False):
    source: Source
    layout: Layout
    args: tuple[Argument, ...]
    addresses: tuple[int, ...]  # of the storages
    alignments: tuple[int, ...]  # the address of each must be a multiple of this to be used in place
    images: dict[int, NDArray[Any]]  # by parameter; views that stay writeable
    reference: bool = False  # a run to compare with, which no memory cap applies to

    def bases(self, stage: Stage, piece: Piece) -> list[int] | None:
        """The transformed kernel's extra arguments, or None if the untouched source will do."""
        layout = self.layout
        starts = {move.storage: move.held.start for move in stage.shared + piece.moves}
        places = [layout.bindings.get(i) for i, param in enumerate(layout.summary.params) if param.kind == "global"]
        bases = [starts[place.storage] - place.offset if place else 0 for place in places]
        return bases if any(bases) or (layout.summary.sees_launch and piece.chunk != layout.grid.whole) else None


def image_shape(param: Param, array: NDArray[Any]) -> tuple[tuple[int, ...], int]:
    """An image's size, width first, and its channels."""
    dims = 3 if "image3d" in param.type.name else 2
    return array.shape[:dims][::-1], math.prod(array.shape[dims:])
