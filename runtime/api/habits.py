"""A launch whose caller always waits for it at once gains nothing by being queued. So it runs within the call."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runtime.api.blocks import Block, Episode, Row
from runtime.api.common import Common
from runtime.api.direct import Direct
from runtime.api.routing import Route
from runtime.api.task import DirectTask, Task
from runtime.devices.health import DEVICE_ERRORS
from runtime.devices.immediate import Immediate
from runtime.devices.residence import loss
from runtime.devices.stream import Tokens
from runtime.errors import DataLost
from runtime.interrupts import Uninterrupted
from runtime.memory.failures import Spoiled
from runtime.memory.owners import extent_of

if TYPE_CHECKING:
    from runtime.tune.online import OnlineTuner

_LONGEST_S = 0.003
_PROMPT_S = 0.0003  # from a launch's end to a wait that counts as at once
_RUNS = 8  # for each launch that its route lasts
_MOST_HABITS = 64  # of one kernel
_SETBACK = 16  # prompt waits that it takes to make up for one that did not come


@dataclass(slots=True)
class Habit:
    immediate: Immediate
    route: Route
    row: Row
    tuner: "OnlineTuner | None"
    table: "dict[Hashable, Habit]"  # its kernel's
    key: Hashable
    runs: int = 0


class _Over(Episode):
    """That of every immediate launch."""

    def __init__(self, common: Common) -> None:
        super().__init__(lambda _: None, lambda: None, common.failures)
        self.done, self.unwaited = True, False

    def finish(self) -> None:
        self.unwaited = False


class Habits:
    """Callers hold the runtime's lock."""

    def __init__(self, common: Common, direct: Direct, is_idle: Callable[[], bool]) -> None:
        self._common, self._direct, self._is_idle = common, direct, is_idle
        self._episode = _Over(common)
        self._latest: Habit | None = None
        self._next_id = -1  # unless there has been another launch since the latest

    def observe(self) -> None:
        """Just before a caller waits for every direct launch."""
        self._episode.unwaited = False
        if not (alone := self._direct.alone()):
            return
        known, tokens, args, start_s = alone
        route, step, key = known.route, known.step, known.key
        if known.stream.timed or known.trying or route.total_s > _LONGEST_S or not (known.row.timing and key):
            return
        pointers = sum([param.kind in ("global", "constant") for param in step.layout.summary.params])
        apart = 0 < pointers == len(known.lent) == sum([bool(datum.nbytes) for datum, _ in step.claims])
        if apart and time.perf_counter() < start_s + route.total_s + _PROMPT_S:
            route.shape.prompt_waits += 1
            if route.shape.prompt_waits > 1:
                table, key = (kernel := key[0]).habits, kernel.habit_key(key, tokens)
                if len(table) > _MOST_HABITS:
                    table.clear()
                table[key] = Habit(Immediate(route.device, step, args), route, known.row, known.tuner, table, key)

    def run(self, habit: Habit, tokens: Tokens, args: Sequence[Any]) -> Task | None:
        """None if the launch must go the usual way."""
        common, direct, immediate, episode = self._common, self._direct, habit.immediate, self._episode
        if episode.unwaited and (latest := self._latest):  # that began a chain, whose arrays are better left there
            latest.route.shape.prompt_waits, episode.unwaited = -_SETBACK, False
            self._end(latest)
            return None
        if habit.runs >= _RUNS * habit.route.lasts or immediate.device.health.retired:
            self._end(habit)
            return None
        if direct.block or common.failures.spoiled or not self._is_idle():
            return None
        again, self._latest = self._latest is habit and self._next_id == common.next_id, None
        if not again and direct.stream:
            direct.stream.forget_arguments(immediate.kernel)
        block = Block(episode, immediate.device.id, common.next_id, time.perf_counter())
        try:
            with Uninterrupted():
                if not immediate.run(tokens, args, again):
                    return None
        except DEVICE_ERRORS as error:
            return self._failed(habit, args, error)
        block.rows.append(habit.row)
        block.bytes_in[0], block.bytes_out, block.end_s = immediate.bytes_in, immediate.bytes_out, time.perf_counter()
        common.history.add(1, block.records)
        habit.runs += 1
        self._latest, episode.unwaited = habit, True
        self._next_id = common.next_id = common.next_id + 1
        return DirectTask(block.first_id, block)

    def _end(self, habit: Habit) -> None:
        """The next launch chooses its device afresh, is timed, and may try another local size."""
        if habit.table.pop(habit.key, None):
            route, kernels_s = habit.route, habit.runs * habit.route.kernel_s
            route.uses, self._direct.budget = route.lasts, 0
            route.shape.timing.starve(route.device.id, kernels_s)
            if habit.tuner:
                habit.tuner.earn(kernels_s)

    def _failed(self, habit: Habit, args: Sequence[Any], cause: Exception) -> Task | None:
        device, common, summary = habit.immediate.device, self._common, habit.route.shape.layout.summary
        device.health.note(cause)
        self._end(habit)
        self._direct.close()
        if not habit.immediate.torn:
            return None
        names = " and ".join(summary.params[index].name for index in sorted(summary.written))
        error = DataLost(f"task {common.next_id} ({summary.name}) needs {names}, whose {loss(device.id, cause)}")
        for array in map(args.__getitem__, summary.written):
            common.failures.spoil(error, Spoiled(*extent_of(array), array))
        return common.failed_task(error, ())
