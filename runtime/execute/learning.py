"""Teaches the cost model and the online tuners, from the launches that the engine has placed."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from runtime.engine.history import ChunkRecord, kernel_time_s
from runtime.engine.loops import Decision
from runtime.execute.executor import Placing
from runtime.execute.launches import Launch, Shape
from runtime.execute.log import Log
from runtime.execute.rows import rows_of
from runtime.execute.tickets import Ticket
from runtime.measure.costs import CostModel
from runtime.memory.buffers import Buffer

if TYPE_CHECKING:
    from runtime.tune.online import OnlineTuner

_WHILE_TRYING = 16  # launches, between looks at whether a trial has ended


class Lesson(NamedTuple):
    """How a placement began."""

    shape: Shape
    of_request: bool
    pinned: bool  # most of its bytes were
    crowded: bool  # other devices had work
    queued: bool  # its own had
    trying: "OnlineTuner | None"


class Learner:
    """In the session's thread, with the lock."""

    def __init__(self, costs: CostModel, log: Log) -> None:
        self._costs, self._log = costs, log

    def prepare(
        self,
        launch: Launch,
        placing: Placing,
        decision: Decision | None,
        buffers: Sequence[Buffer],
        crowded: bool,
        queued: bool,
    ) -> Lesson | None:
        """It may give the placing a local size to try, and the decision a launch at which to come back for that."""
        form, shape, device, trying = launch.form, launch.shape, placing.device.id, None
        if shape.reference:
            return None
        form.count()
        kernel_s = shape.timing.seconds(device, 1, False)
        launches, form.credited = form.launches - form.credited, form.launches
        if launches > 1:
            shape.timing.starve(device, kernel_s * (launches - 1))
        tunable = decision and placing.chunk is shape.whole and not (shape.layout.tied or launch.target)
        if decision and tunable and (tuner := shape.tuning.tuner(device, kernel_s)):
            tuner.earn(kernel_s * launches)
            if candidate := tuner.propose():
                placing.setting, trying = shape.tuning.settings[device]._replace(local=candidate.local), tuner
            wait = _WHILE_TRYING * (queued or not trying) if tuner.is_waiting else tuner.lacking_s() / kernel_s
            decision.floor = max(0, decision.left - int(min(wait, decision.left)))
        pinned = sum([buffer.nbytes if buffer.pinned else -buffer.nbytes for buffer in buffers]) > 0
        return Lesson(shape, launch.target is not None, pinned, crowded, queued, trying)

    def learn(self, lesson: Lesson, ticket: Ticket, crowded: bool) -> None:
        """From a placement that has ended. It was `crowded` at its end if other devices have work."""
        shape, crowded = lesson.shape, crowded or lesson.crowded
        rows = rows_of([ticket]) if ticket.stamps and not (ticket.parts or ticket.share) else []
        if lesson.trying:
            settings = dict(shape.tuning.settings)
            lesson.trying.report(kernel_time_s(rows), rows[-1].end_s - rows[0].start_s if rows else math.inf)
            if settings != shape.tuning.settings:
                self._log.retract_all()
        # Requests have many slices alike, and slow each other down in ways that the engine learns itself.
        elif rows and (not lesson.of_request or (not crowded and shape.timing.stands_for(rows[0].device))):
            self._observe(lesson, rows, crowded)

    def _observe(self, lesson: Lesson, rows: Sequence[ChunkRecord], crowded: bool) -> None:
        device, items, pinned = rows[0].device, sum([math.prod(row.size) for row in rows]), lesson.pinned
        occupied_s = rows[-1].end_s - rows[0].start_s
        lesson.shape.timing.observe(device, items, crowded or lesson.queued, kernel_time_s(rows), occupied_s)
        if writes := [row.phases["write"] for row in rows if row.bytes_in and "write" in row.phases]:
            # Most of the delay comes before the first copy reaches the bus, if the host is crowded or copies them too.
            start_s = rows[0].start_s if (crowded or not pinned) and not lesson.queued else writes[0].start_s
            # Between copies from locked pages there is only Python, and the first time the locking.
            copies_s = sum([each.busy_s for each in writes]) if pinned and not crowded else writes[-1].end_s - start_s
            self._costs.links[device].observe(sum([row.bytes_in for row in rows]), pinned, crowded, copies_s)
