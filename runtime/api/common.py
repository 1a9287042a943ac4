"""What the two ways of running a launch share."""

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from runtime.api.registry import Registry
from runtime.api.task import Task
from runtime.devices.residence import Datum
from runtime.engine.history import ChunkRecord, History, kernel_time_s
from runtime.errors import Dropped
from runtime.measure.costs import CostModel, LaunchTiming
from runtime.memory.failures import Failures, Spoiled
from runtime.tune.library import Library

if TYPE_CHECKING:
    from runtime.api.request import Request


class Common:
    """`lock` guards all of it."""

    def __init__(self, registry: Registry, costs: CostModel, library: Library) -> None:
        self.lock = threading.RLock()
        self.registry, self.costs, self.library = registry, costs, library
        self.history, self.failures = History(), Failures()
        self.next_id = 0
        self.spared: frozenset[str] = frozenset()  # devices not worth opening, unless no other will do
        self.one_off = False  # the launches are those of a job with no loops
        self.due: list[tuple[Task, BaseException | None]] = []  # futures to conclude

    def conclude_due(self) -> None:
        """Without the lock, which the threads that this wakes will want."""
        if self.due:
            with self.lock:
                due, self.due = self.due, []
            for task, error in due:
                task.conclude(error)

    def failed_task(self, error: BaseException, written: Sequence[Datum]) -> Task:
        """For a launch that was not made."""
        task = Task(self.next_id, self.failures)
        self.next_id += 1
        self.failures.add(error)
        for datum in written:
            self.spoil(datum, error)
        task.conclude(error)
        return task

    def note_outcome(self, request: "Request", error: BaseException | None) -> None:
        """Of a held launch that has ended. What a failed one writes is undefined."""
        for index, claim in request.claims.items() if not isinstance(error, Dropped) else ():
            datum = request.data[index]
            if claim.written and error:
                self.spoil(datum, error)
            elif claim.replaces(datum.nbytes):
                datum.error = None
        if error and not (request.target and request.target.disposable and isinstance(error, Dropped)):
            self.failures.add(error)

    def spoil(self, datum: Datum, error: BaseException) -> None:
        datum.error = error
        if not datum.lasting:
            self.failures.spoil(error, Spoiled(datum.address, datum.address + datum.nbytes, datum.owner))

    def learn(
        self,
        timing: LaunchTiming,
        records: Sequence[ChunkRecord],
        pinned: bool,
        crowded: bool = False,
        queued: bool = False,
    ) -> None:
        """From the records of one placement, `crowded` by other devices or `queued` with others on its own."""
        device = records[0].device
        items = sum([math.prod(record.size) for record in records])
        kernel_s = kernel_time_s(records)
        timing.observe(device, items, crowded or queued, kernel_s, records[-1].end_s - records[0].start_s)
        if writes := [record.phases["write"] for record in records if record.bytes_in and "write" in record.phases]:
            nbytes = sum([record.bytes_in for record in records])
            # On a crowded host, most of the delay comes before the first copy reaches the bus.
            start_s = records[0].start_s if crowded and not queued else writes[0].start_s
            # Between copies from locked pages there is only Python, and the first time the locking.
            copies_s = sum([each.busy_s for each in writes]) if pinned and not crowded else writes[-1].end_s - start_s
            self.costs.links[device].observe(nbytes, pinned, crowded, copies_s)
