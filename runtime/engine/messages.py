"""Events go into the engine; instructions come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from runtime.engine.dependencies import Span
from schedulers import Placement, Task, WakeAt


@dataclass(frozen=True)
class Submitted:
    tasks: Sequence[tuple[Task, Sequence[Span]]]


@dataclass(frozen=True)
class ChunkDone:
    placement: Placement
    error: BaseException | None = None


@dataclass(frozen=True)
class Woken:
    """The time that a WakeAt named has come."""


@dataclass(frozen=True)
class Cancelled:
    """Start nothing more of the work submitted so far."""

    error: BaseException


@dataclass(frozen=True)
class Finished:
    task: Task
    error: BaseException | None


Event: TypeAlias = Submitted | ChunkDone | Woken | Cancelled
Instruction: TypeAlias = Placement | Finished | WakeAt
