"""The unfinished tasks and what they wait for."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from runtime.engine.dependencies import Span
from runtime.engine.estimates import Work
from runtime.engine.loops import Decision, Family
from runtime.errors import Dropped
from schedulers import Device, Placement, Task


@dataclass(slots=True, eq=False)
class Node:
    task: Task
    spans: Sequence[Span]
    work: Work
    unplaced: list[tuple[int, int]]
    family: Family | None = None
    follows: bool = False  # launches that the engine has not seen
    situation: Hashable = None  # when its first group was placed
    placements: list[Placement] = field(default_factory=list)
    decision: Decision | None = None  # that it was placed by, or gave rise to
    waits_for: int = 0
    followers: "list[Node]" = field(default_factory=list)
    devices: set[Device] = field(default_factory=set)  # that it has been placed on
    unplaced_leaders: int = 0  # of the tasks that it waits for
    leader_devices: Counter[Device] = field(default_factory=Counter)  # where the others are
    patient: bool = False  # it waits for a solitary task
    offered: bool = False
    alone_s: dict[str, float] = field(default_factory=dict)  # once it is begun, renewed as each device ends a chunk
    placed_s: float = 0
    due_s: float = 0  # when it should end; infinite unless it was placed all at once, on idle devices
    running: int = 0
    error: BaseException | None = None

    @property
    def behind(self) -> Device | None:
        """The one device whose queue holds all that this task waits for."""
        if self.unplaced_leaders or len(self.leader_devices) != 1 or self.patient or self.work.solitary:
            return None
        (device,) = self.leader_devices
        return device if device.id in self.task.devices else None

    def follow(self, leader: "Node") -> None:
        leader.followers.append(self)
        self.waits_for += 1
        self.patient |= leader.work.solitary
        self.unplaced_leaders += 1
        if not leader.unplaced:
            self.leader_placed(leader)

    def leader_placed(self, leader: "Node") -> None:
        self.unplaced_leaders -= 1
        self.leader_devices.update(leader.devices)

    def _inherited(self, leader: "Node") -> BaseException | None:
        """A dropped request has written nothing, which matters only to a task that uses what it should have."""
        if not isinstance(leader.error, Dropped) or (self.task.request and leader.task.request is self.task.request):
            return leader.error
        missing = [span for span in leader.spans if span.written]
        if any(ours.start < its.stop and its.start < ours.stop for ours in self.spans for its in missing):
            return Dropped(
                f"task {self.task.id} ({self.task.name}) was dropped with task {leader.task.id}, whose results it uses"
            )
        return None

    def leader_ended(self, leader: "Node") -> None:
        self.waits_for -= 1
        self.error = self.error or self._inherited(leader)
        if leader.unplaced:
            self.unplaced_leaders -= 1
        else:
            self.leader_devices -= Counter(leader.devices)
