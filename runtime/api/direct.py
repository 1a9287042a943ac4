"""Launches that the engine could not speed up go from the calling thread straight to one device.

Nothing waits for them one by one. Their tasks become done together, once someone waits or they have
run out, and only then do results return to NumPy arrays. Callers hold the runtime's lock.
"""

import contextlib
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from runtime.api.blocks import Block, Episode, Row
from runtime.api.common import Common
from runtime.api.request import Request
from runtime.api.routing import Route
from runtime.api.task import DirectTask, Task
from runtime.devices.execute import DEVICE_ERRORS, failure
from runtime.devices.stream import Event, Step, Stream, Tokens

_BEAT_S = 50e-6  # a launch counts once for each of these that it should take
_FIRST_BLOCK, _LARGEST_BLOCK = 32, 1024  # beats; the caller is held back at two blocks ahead of the device
_WORTH_TIMING_S, _WORTH_OVERLAP_S = 200e-6, 30e-6
_WORKING_SET, _MOST_STEPS, _MOST_GROWTH = 64, 4096, 1 << 30  # steps, steps, and bytes held beyond the first


@dataclass(slots=True)
class Known:
    """A launch that can be repeated with no more checks."""

    step: Step
    row: Row
    beats: int
    request: Request
    route: Route
    stream: Stream


class Direct:
    def __init__(
        self, common: Common, settle: Callable[[Episode], None], hurry: Callable[[], None], watch: Callable[[], None]
    ) -> None:
        """Tasks call `settle` to wait, and `hurry` to ask without waiting. `watch` is told of unfinished launches."""
        self._common, self._settle, self._hurry, self._watch = common, settle, hurry, watch
        self.known: dict[Hashable, Known] = {}
        self.stream: Stream | None = None
        self.block: Block | None = None  # None if every launch is done
        self.budget = 0  # beats until the block ends
        self.always_timed = False
        self._held: list[Request] = []
        self._previous: tuple[Block, list[Event]] | None = None
        self._block_beats = self._working_bytes = self._settled_bytes = 0
        self._due_s = 0.0  # when the launches so far should have ended
        self._first: Route | None = None

    @property
    def ahead_s(self) -> float:
        """How long the launches so far should still take, leaving out repeats."""
        return max(0.0, self._due_s - time.perf_counter())

    def again(self, known: Known, tokens: Tokens) -> Task:
        common, stream, block = self._common, self.stream, self.block or self._open_block()
        assert stream
        try:
            if stream.timed:
                self._launch_timed(known, tokens, [])
            else:
                stream.launch(known.step, tokens)
        except Exception as error:
            return self._failed(known.request, stream.device.id, error)
        block.rows.append(known.row)
        self.budget -= known.beats
        common.next_id = (id := common.next_id) + 1
        return DirectTask(id, block)

    def replay(self, tape: Sequence[tuple[int, Tokens]], keys: Sequence[Hashable], start: int) -> int:
        """Launch the entries from `start` on, for as long as they are known. Returns where that ended."""
        stream, budget = self.stream, self.budget
        if not stream or stream.timed or budget <= 0 or keys[tape[start][0]] not in self.known:
            return start
        known: dict[int, Known | None] = {}
        rows, launch = (self.block or self._open_block()).rows, stream.launch
        before, entry, problem = len(rows), None, None
        try:
            for which, tokens in tape[start : start + budget]:
                entry = known.get(which) or known.setdefault(which, self.known.get(keys[which]))
                if not entry or budget <= 0:
                    break
                launch(entry.step, tokens)
                rows.append(entry.row)
                budget -= entry.beats
        except Exception as error:
            problem = error
        finally:
            self.budget = budget
            self._common.next_id += len(rows) - before
        if problem and entry:
            self._failed(entry.request, stream.device.id, problem)
            return len(tape)
        return start + len(rows) - before

    def first(self, request: Request, route: Route, key: Hashable, tokens: Tokens) -> Task:
        """Takes over the hold on the request's arrays."""
        if (known := self.known.get(key)) and self.stream and self.stream.device is route.device:
            self._common.registry.release(request)
            return self.again(known, tokens)
        try:
            try:
                stream = self._stream_for(request, route)
            finally:
                self._held.append(request)
            block, layout = self.block or self._open_block(), request.launch.layout
            overlap = route.kernel_s > _WORTH_OVERLAP_S and request.shape.items < route.device.filling_items
            step, uploads, nbytes = stream.bind(request.launch, request.data, request.claims, overlap)
            row = Row(request.name, layout.grid.offset, layout.grid.size, request.shape.timing, request.pinned)
            known = Known(step, row, 1 + int(route.kernel_s / _BEAT_S), request, route, stream)
            if stream.timed:
                self._launch_timed(known, tokens, uploads)
            else:
                stream.launch(step, tokens)
            stream.flush()
        except Exception as error:
            return self._failed(request, route.device.id, error)
        if key:
            self.known[key] = known
        if len(self._held) <= _WORKING_SET:
            self._working_bytes = stream.held_bytes
        for index, claim in request.claims.items():
            if claim.replaces(request.data[index].nbytes):
                request.data[index].error = None
        block.bytes_in[len(block.rows)] = nbytes
        block.rows.append(row)
        self.budget -= known.beats
        self._due_s = max(self._due_s, time.perf_counter()) + route.total_s
        self._common.next_id += 1
        return DirectTask(self._common.next_id - 1, block)

    def _stream_for(self, request: Request, route: Route) -> Stream:
        stream = self.stream
        if stream and not (
            stream.device is route.device
            and len(self._held) < _MOST_STEPS
            and stream.held_bytes - self._working_bytes < _MOST_GROWTH
            and stream.has_room(request.data)
        ):
            self.interrupt()
        if not self.stream:
            self.stream = Stream(route.device, self.always_timed or route.fresh or route.kernel_s > _WORTH_TIMING_S)
            self.stream.make_room(request.data)
            self._first, self._settled_bytes = route, -1
            self.budget = self._block_beats = _FIRST_BLOCK
        return self.stream

    def _launch_timed(self, known: Known, tokens: Tokens, uploads: list[Event]) -> None:
        assert self.stream and self.block
        self.block.queued_s = self.block.queued_s or time.perf_counter()
        self.block.events.append({"write": uploads, "kernel": [self.stream.launch(known.step, tokens)]})

    def _open_block(self, episode: Episode | None = None) -> Block:
        assert self.stream
        episode = episode or Episode(self._settle, self._hurry, self._common.failures)
        self.block = Block(episode, self.stream.device.id, self._common.next_id, time.perf_counter())
        self._watch()
        return self.block

    def roll(self, route_kernel_s: float) -> int:
        """Begin a new block, once the one before this has ended. Returns the beats since the last time."""
        stream, block, beats = self.stream, self.block, self._block_beats - self.budget
        assert stream
        self.budget = self._block_beats = min(_LARGEST_BLOCK, 2 * self._block_beats)
        try:
            if stream.timed and not self.always_timed and route_kernel_s < _WORTH_TIMING_S:
                stream.stop_timing()
            if block and block.rows:
                markers = stream.mark()
                self._land_previous()
                self._previous = block, markers
                self._open_block(block.episode)
        except Exception as error:
            self._abandon(error)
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
        for index in range(len(block.rows)) if block.timed else ():
            if timing := (row := block.rows[index]).timing:
                self._common.learn(timing, [block.record(index)], row.pinned, crowded=False)

    def markers(self) -> list[Event]:
        with contextlib.suppress(*DEVICE_ERRORS):  # settling reports it
            return self.stream.mark() if self.stream else []
        return []

    @staticmethod
    def wait_for(markers: list[Event]) -> None:
        """Needs no lock."""
        with contextlib.suppress(*DEVICE_ERRORS):
            for marker in markers:
                marker.wait()

    def settle(self) -> None:
        """Wait for every launch. A stream that only repeats itself on lasting arrays stays open."""
        if not (stream := self.stream):
            return
        if self.block:
            try:
                reads, self.block.bytes_out = stream.finish_at_home()
                if self.block.events:
                    self.block.events[-1]["read"] = reads
                self._land_previous()
                self._record(self.block)
            except Exception as error:
                self._abandon(error)
                return
        grew = 0 <= self._settled_bytes < stream.held_bytes
        self._settled_bytes, self._due_s = stream.held_bytes, 0
        if grew or any(datum.homeward for request in self._held for datum in request.data):
            self._release()
        self._conclude(None)

    def close(self) -> None:
        self.settle()
        self._release()

    def interrupt(self) -> None:
        """Close, for the sake of a launch that cannot join."""
        if self._first and self.block:
            self._first.held_up_s(self.ahead_s)
        self.close()

    def _release(self) -> None:
        held, self._held, self.stream = self._held, [], None
        self.known.clear()
        for request in held:
            self._common.registry.release(request)

    def _failed(self, request: Request, device: str, error: Exception) -> Task:
        """The launch could not be made. Those before it are not affected."""
        common, written = self._common, request.written
        self.close()
        task = Task(common.next_id, common.failures)
        common.next_id += 1
        common.failures.add(explained := failure(task.id, request.name, device, error))
        for datum in written:
            datum.error = explained
        task.conclude(explained)
        return task

    def _abandon(self, error: Exception) -> None:
        """The device failed, and there is no telling in which launch."""
        assert self.stream
        explained = failure(self._common.next_id - 1, self._held[-1].name, self.stream.device.id, error)
        self.stream.abandon()
        for request in self._held:
            for datum in request.written:
                datum.error = explained
        self._previous = None
        self._release()
        self._common.failures.add(explained)
        self._conclude(explained)

    def _conclude(self, error: BaseException | None) -> None:
        block, self.block = self.block, None
        if block:
            self._common.due += [(task, error) for task in block.episode.end(error)]
