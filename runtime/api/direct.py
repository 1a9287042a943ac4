"""Launches that the engine could not speed up go from the calling thread straight to one device.

Nothing waits for them one by one. Their tasks become done together, once someone waits or they have
run out, and only then do results return to NumPy arrays. Callers hold the runtime's lock.
"""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from runtime import breadcrumbs
from runtime.access.grid import Grid
from runtime.api.blocks import Block, Episode, Row
from runtime.api.common import Common
from runtime.api.journal import Entry, Journal, Remake
from runtime.api.lease import Lease, Lent, lent_by
from runtime.api.request import Request
from runtime.api.routing import TINY_S, Route
from runtime.api.task import DirectTask, Task
from runtime.devices.device import Device
from runtime.devices.health import DEVICE_ERRORS
from runtime.devices.stream import Event, Step, Stream, Tokens, has_ended
from runtime.interrupts import Uninterrupted
from runtime.plan.calls import DEFAULT

if TYPE_CHECKING:
    from runtime.tune.online import OnlineTuner

_BEAT_S = 12e-6  # a launch counts once for each of these that it should take
_FIRST_BLOCK, _LARGEST_BLOCK = 4, 4096  # beats; the caller is held back at two blocks ahead of the device
_TIMED_BLOCK = 8  # after it, tiny launches go untimed
_WORTH_OVERLAP_S = 30e-6
# A stream ends once it has this many steps, or has taken on this many bytes since its first steps.
_MOST_STEPS, _MOST_GROWTH, _FIRST_STEPS = 4096, 1 << 30, 64
_SMALL_STEPS, _SMALL_BYTES = 16, 256 << 20  # a larger one outlasts an episode only if it has stopped growing


@dataclass(slots=True)
class Known:
    """A launch that can be repeated with no more checks."""

    step: Step
    row: Row
    beats: int
    route: Route
    lent: list[Lent]
    stream: Stream
    remake: Remake
    key: Any  # its call's, which begins with the kernel; None if it is not to be repeated
    claimed: bool = False
    tuner: "OnlineTuner | None" = None
    trying: bool = False  # the tuner is to be asked about its next launch


class Direct:
    def __init__(
        self,
        devices: Sequence[Device],
        common: Common,
        settle: Callable[[Episode], None],
        hurry: Callable[[], None],
        watch: Callable[[], None],
    ) -> None:
        """Tasks call `settle` to wait, and `hurry` to ask without waiting. `watch` is told of unfinished launches."""
        self._common, self._settle, self._hurry, self._watch = common, settle, hurry, watch
        self.known: dict[Hashable, Known] = {}
        self.stream: Stream | None = None
        self.block: Block | None = None  # None if every launch is done
        self.budget = 0  # beats until the block ends
        self.era = object()
        self.always_timed = False
        self._lease = Lease(common.registry)
        self._previous: tuple[Block, list[Event]] | None = None
        self._block_beats = self._first_bytes = self._settled_steps = 0
        self._seen: set[int] = set()  # launches so far, by hash
        self._novel = False  # the stream has a launch that may never come again, so its buffers are better reused
        self._due_s = 0.0  # when the launches so far should have ended
        self._leader: Route | None = None  # of the episode's first launch
        self._journal = Journal(devices, common)

    @property
    def ahead_s(self) -> float:
        """How long the launches so far should still take, leaving out repeats."""
        return max(0.0, self._due_s - time.perf_counter())

    def again(self, known: Known, tokens: Tokens, args: Sequence[Any]) -> Task | None:
        """None if the launch needs the usual checks after all."""
        if self.budget <= 0 or known.stream is not self.stream:
            return None
        if known.claimed:
            return self._launch(known, tokens)
        with Uninterrupted():
            if not self._lease.renew(known.lent, args):
                return None
            self._journal.args[known.step] = args
            return self._launch(known, tokens)

    def reshaped(self, known: Known, tokens: Tokens, grid: Grid) -> Task | None:
        """A launch that has claimed its whole arrays, again with other sizes and indices."""
        if self.budget <= 0 or known.stream is not self.stream or not known.claimed:
            return None
        if grid != known.row.grid:
            known.row = known.row._replace(grid=grid)
        known.step.reshape(grid)
        return self._launch(known, tokens)

    def _launch(self, known: Known, tokens: Tokens) -> Task:
        stream, block, claims = known.stream, self.block or self._open_block(), None
        try:
            if known.claimed and not (stream.timed or known.trying):
                stream.launch(known.step, tokens)
            else:
                claims = len(stream.undos)
                if problem := self._launch_slowly(known, tokens, block):
                    return self._failed(known, tokens, problem, made=True)
        except Exception as error:
            return self._failed(known, tokens, error, claims)
        return self._count(known, tokens, block)

    def _count(self, known: Known, tokens: Tokens, block: Block) -> Task:
        block.rows.append(known.row)
        self._journal.flat += known, tokens, known.row
        self.budget -= known.beats
        self._common.next_id = (id := self._common.next_id) + 1
        return DirectTask(id, block)

    def _failed(
        self, known: Known, tokens: Tokens, error: Exception, claims: int | None = None, made: bool = False
    ) -> Task:
        assert self.block
        with Uninterrupted():
            if not made and (task := self._refused((known, tokens, known.row), claims, error)):
                return task
            task = self._count(known, tokens, self.block)
            self._abandon(error)
            return task

    def _launch_slowly(self, known: Known, tokens: Tokens, block: Block) -> Exception | None:
        """Raises if the launch was not made. Returns what went wrong after it was."""
        stream, uploads, claims = known.stream, list[Event](), not known.claimed
        if claims:
            uploads, block.bytes_in[len(block.rows)] = stream.claim(known.step)
            known.claimed, self._leader = True, self._leader or known.route
            self._due_s = max(self._due_s, block.start_s) + known.route.total_s
        trial = known.tuner.propose() if known.tuner and known.trying else None
        if known.trying:
            stream.regroup(known.step, trial or known.route.shape.tuning.settings[stream.device.id])
            known.trying = trial is not None
        if trial:
            stream.finish()
        if stream.timed:
            block.queued_s = block.queued_s or time.perf_counter()
        event = None if trial else stream.launch(known.step, tokens)
        try:
            event = event or self._try(known, tokens, block)
            if stream.timed:
                block.events.append({"write": uploads, "kernel": [event]})
            if claims:
                stream.flush()
        except Exception as error:
            return error
        return None

    def _try(self, known: Known, tokens: Tokens, block: Block) -> Event:
        assert known.tuner
        kernel_s = wall_s = math.inf
        try:
            event, kernel_s, wall_s = known.stream.launch_alone(known.step, tokens)
        finally:
            known.tuner.report(kernel_s, wall_s)
        block.trials.add(len(block.rows))
        return event

    def replay(self, tape: Sequence[tuple[int, Tokens]], keys: Sequence[Hashable], start: int) -> int:
        """Launch the entries from `start` on, for as long as they need nothing else. Returns where that ended."""
        stream, budget = self.stream, self.budget
        entry = self.known.get(keys[tape[start][0]])
        if not (stream and entry and entry.claimed) or stream.timed or budget <= 0:
            return start
        known: dict[int, Known | None] = {}
        rows, launch = (self.block or self._open_block()).rows, stream.launch
        before, note, problem = len(rows), self._journal.flat.extend, None
        try:
            for position in range(start, len(tape)):
                which, tokens = tape[position]
                entry = known.get(which) or known.setdefault(which, self.known.get(keys[which]))
                if not entry or budget <= 0 or not entry.claimed or entry.trying:
                    break
                launch(entry.step, tokens)
                rows.append(entry.row)
                note((entry, tokens, entry.row))
                budget -= entry.beats
        except Exception as error:
            problem = error
        finally:
            self.budget = budget
            self._common.next_id += len(rows) - before
        reached = start + len(rows) - before
        if problem and entry:
            self._failed(entry, tape[reached][1], problem)
        return reached + bool(problem)

    def first(self, request: Request, route: Route, key: Hashable, tokens: Tokens, sweep: bool = False) -> Task:
        """Takes over the hold on the request's arrays. A `sweep` claims them whole."""
        stream, lent = self._stream_for(request, route), lent_by(request)
        self._lease.adopt(request)
        key = key if request.repeatable else None
        known = self.known.get(key)
        if sweep or not (known and known.lent == lent):
            launch, shape = request.launch, request.shape
            overlap = route.kernel_s > _WORTH_OVERLAP_S and shape.items < route.device.filling_items
            setting = DEFAULT if sweep else shape.tuning.settings[route.device.id]
            step = stream.step(launch, request.data, request.whole_claims if sweep else shape.claims, setting, overlap)
            row = Row(request.name, launch.layout.grid, None if sweep else shape.timing, request.pinned)
            known = Known(step, row, 1 + int(route.kernel_s / _BEAT_S), route, lent, stream, request.remake, key)
            breadcrumbs.leave("running", request.name, stream.device.id)
            self.known[key or known.step] = known
            self._novel |= hash(key) not in self._seen
            if len(self._seen) > _MOST_STEPS:
                self._seen.clear()
            self._seen.add(hash(key))
            if len(stream.steps) <= _FIRST_STEPS:
                self._first_bytes = self._lease.nbytes
        known.route, self._journal.args[known.step] = route, request.launch.args
        if not sweep and (tuner := request.shape.tuning.tuner(route.device.id, route.kernel_s)):
            known.tuner, known.trying = tuner, True
            tuner.earn(route.kernel_s)
        return self._launch(known, tokens)

    def _stream_for(self, request: Request, route: Route) -> Stream:
        stream = self.stream
        if stream and not (
            stream.device is route.device
            and len(stream.steps) < _MOST_STEPS
            and self._lease.nbytes - self._first_bytes < _MOST_GROWTH
            and stream.has_room(request.data)
        ):
            self.interrupt()
        if not self.stream:
            self.stream = Stream(route.device, self.always_timed or route.fresh or route.kernel_s > TINY_S)
            self.budget = self._block_beats = _FIRST_BLOCK * route.lasts
            self._settled_steps = _MOST_STEPS
        return self.stream

    def _open_block(self, episode: Episode | None = None) -> Block:
        assert self.stream
        if not episode:
            episode = Episode(self._settle, self._hurry, self._common.failures)
            self._journal.begin()
        self.block = Block(episode, self.stream.device.id, self._common.next_id, time.perf_counter())
        self._watch()
        return self.block

    def roll(self, kernel_s: float) -> int:
        """Begin a new block, once the one before this has ended. Returns the beats since the last time."""
        stream, block, beats = self.stream, self.block, self._block_beats - self.budget
        assert stream
        try:
            if block and block.rows:
                markers = stream.mark()
                self._land_previous()
                self._previous = block, markers
                self._open_block(block.episode)
                self._journal.trim()
            if stream.timed and not self.always_timed and kernel_s < TINY_S and self._block_beats >= _TIMED_BLOCK:
                stream.stop_timing()
        except Exception as error:
            self._abandon(error)
        self.budget = self._block_beats = min(_LARGEST_BLOCK, 2 * max(beats, self._block_beats))
        rounds = beats / max(1, sum([known.beats for known in self.known.values()]))  # as if they took turns
        for known in self.known.values():
            if known.tuner:
                known.tuner.earn(rounds * known.route.kernel_s)
                known.trying = True
        return beats

    def _land_previous(self) -> None:
        if self._previous and self.block:
            (block, markers), self._previous = self._previous, None
            for marker in markers:
                marker.wait()
            self._record(block)
            if not self.block.events:
                self.block.start_s = block.end_s

    def _record(self, block: Block) -> None:
        block.close(time.perf_counter())
        if block.rows:
            self._common.history.add(len(block.rows), block.records)
        if block.timed:
            for index, row in enumerate(block.rows):
                if row.timing and index not in block.trials and (launches := row.timing.stands_for(block.device)):
                    self._common.learn(row.timing, [record := block.record(index)], row.pinned)
                    row.timing.starve(block.device, (launches - 1) * (record.end_s - record.start_s))

    def salvage(self) -> list[str]:
        """For a process that is about to end. Records the launches that are done, and names what may be running."""
        blocks = [self._previous[0]] if self._previous else []
        for block in [*blocks, self.block] if self.block else ():
            if not block.events and block.rows:
                return list(dict.fromkeys(row.kernel for each in (block, self.block) if each for row in each.rows))
            done = len(list(takewhile(lambda events: has_ended(events["kernel"][0]), block.events)))
            running, block.rows, block.events = block.rows[done : done + 1], block.rows[:done], block.events[:done]
            self._record(block)
            if running:
                return [running[0].kernel]
        return []

    def alone(self) -> tuple[Known, Tokens, Sequence[Any], float] | None:
        """The episode's launch, with its arguments and its start, if it has only one."""
        if not (self.block and len(self._journal.flat) == 3 and self._journal.is_complete):
            return None
        known, tokens, _ = self._journal.flat
        return known, tokens, self._journal.args[known.step], self.block.start_s

    def markers(self) -> list[Event]:
        with contextlib.suppress(*DEVICE_ERRORS):  # settling reports it
            return self.stream.mark() if self.stream else []
        return []

    def settle(self, closing: bool = False) -> None:
        """Wait for every launch."""
        if self.stream and (self.block or closing):
            with Uninterrupted():
                self._finish(self.stream, self.block, closing)

    def _finish(self, stream: Stream, block: Block | None, closing: bool) -> None:
        if block:
            try:
                self._land_previous()
                reads, block.bytes_out = stream.finish_at_home()
            except Exception as error:
                self._abandon(error)
                return
            if block.events:
                block.events[-1]["read"] = reads
            try:
                self._record(block)
            except DEVICE_ERRORS as error:  # only the timings are lost
                stream.device.health.note(error)
                block.events, closing = [], True
                self._record(block)
        steps = len(stream.steps)
        tampering = self._lease.tampering()
        problem = self._journal.fail_readers(stream, block.episode, tampering) if tampering and block else None
        if (
            closing
            or tampering
            or self._novel
            or (steps > self._settled_steps and (steps > _SMALL_STEPS or self._lease.nbytes > _SMALL_BYTES))
        ):
            self._release()
        elif block and self._lease.suspend():
            everyone = self._lease.sends_home
            for known in self.known.values():
                if known.claimed and (known.lent or everyone):
                    known.claimed = False
                    del self._journal.args[known.step]
            self.era = object()
            stream.forget_claims()
        self._settled_steps = steps
        self._conclude(problem)

    def close(self) -> None:
        self.settle(closing=True)

    def interrupt(self) -> None:
        """Close, for the sake of a launch that cannot join."""
        if self._leader:
            self._leader.held_up_s(self.ahead_s)
        self.close()

    def _release(self) -> None:
        lease, self._lease = self._lease, Lease(self._common.registry)
        self.stream, self.era, self._novel = None, object(), False
        self._journal.flat, self._journal.args = [], {}
        self.known.clear()
        lease.release()

    def _refused(self, entry: Entry, claims: int | None, error: Exception) -> Task | None:
        """The launch was not made; the stream had so many `claims` before it. None if all are better done again."""
        known, common, stream, journal = entry[0], self._common, entry[0].stream, self._journal
        stream.device.health.note(error)
        maybe_begun = len(getattr(known.step, "ranges", ())) > 1
        if maybe_begun or (stream.device.health.retired and journal.is_complete and stream.can_start_over):
            return None
        try:
            stream.finish()
        except DEVICE_ERRORS:
            return None
        request = journal.remade(entry)
        try:
            stream.take_back(len(stream.undos) if claims is None else claims, error)
            self.close()
            stream.leave()
            task, common.next_id = Task(common.next_id, common.failures), common.next_id + 1
            task.records, problem = journal.make_again(request, task.id, stream.device, error)
            task.conclude(problem)
            return task
        finally:
            common.registry.release(request)

    def _abandon(self, error: Exception) -> None:
        """The device has failed."""
        assert self.stream
        self.stream.device.health.note(error)
        self._previous = None
        problem = self._journal.start_over(self.stream, self.block.episode, error) if self.block else None
        self._release()
        self._conclude(problem)

    def _conclude(self, error: BaseException | None) -> None:
        block, self.block, self._leader, self._due_s = self.block, None, None, 0
        if block and (futures := block.episode.end(error)):
            self._common.due += [(task, block.episode.error_of(task.id)) for task in futures]
