"""Looks for faster kernels while a program runs, in a thread of its own, and puts to use those that it finds.

It costs a launch nothing: it learns where the time goes from a glance at the queues now and then. Its trials are paid
for out of a share of the time that the devices have been busy, and out of what its kernels have saved.
"""

import logging
import math
import time
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from runtime.devices.crew import Crew
from runtime.devices.dry_runs import DryRuns, Work
from runtime.devices.fused import FusedKernel
from runtime.devices.health import DEVICE_ERRORS
from runtime.devices.launching import Event
from runtime.execute.fusing import expect, pattern_of
from runtime.execute.launches import Launch
from runtime.execute.log import Log
from runtime.execute.scouting import Seen, foreseen, glance, stretches
from runtime.execute.tickets import Fused, Line, Ticket
from runtime.tune.library import Library
from runtime.tune.rewriting import Member, Search

SHARE = 0.04
LEAST_BUSY_S = 0.3  # a build cannot be broken off, so a briefer program would feel it when it ends
_LONGEST_TICK_S, _LONGEST_PAUSE_S, _GLANCES_A_DOUBLING = 0.1, 1.0, 10
_LAUNCH_S, _WORTH_REWRITING_S, _LEAST_HEAT, _LEAST_SEEN = 5e-6, 30e-6, 0.03, 3
_TRIAL_RUNS, _BUILD_S, _CPU_BYTES_A_SECOND = 4, 0.1, 4e9
_MOST_SUBJECTS, _MOST_A_KERNEL = 256, 8


class Rewrite(NamedTuple):
    """What has become of some launches in a row, or of one."""

    kernels: tuple[str, ...]
    device: str
    description: str
    source: str  # empty if they run as they are

    def __str__(self) -> str:
        return f"{' + '.join(self.kernels)} on {self.device}: {self.description}"


class _Closed(Exception):
    pass


class _Subject:
    def __init__(self, line: Line, seen: Sequence[Seen], library: Library) -> None:
        self.line, self.shapes = line, [each.shape for each in seen]
        members = [Member(each.shape.program, each.shape.tuning, each.tokens) for each in seen]
        self.search = Search(line.device, members, pattern_of(each.buffers for each in seen), library.outcomes)
        self.heat_s, self.sightings, self.last_id = 0.0, 0, -1
        self.in_use = False  # its best, that is
        if not seen[1:]:
            members[0].tuning.outcomes[line.device.id] = self.search.outcome

    @property
    def seconds(self) -> list[float]:
        return [shape.timing.seconds(self.line.device.id, 1, False) + _LAUNCH_S for shape in self.shapes]

    @property
    def promise(self) -> float:
        search = self.search
        kind = 2 if self.shapes[1:] else 4 if search.heavy else 1
        return self.heat_s * kind / search.outcome.gain / (1 + len(search.outcome.tried)) ** 2


rewriters: "weakref.WeakSet[Rewriter]" = weakref.WeakSet()  # one that is working may outlive its runtime


class Rewriter:
    def __init__(self, log: Log, library: Library) -> None:
        self._log, self._library, self._crew = log, library, Crew(1)
        self._glances: deque[tuple[Line, list[Seen], float]] = deque(maxlen=_MOST_SUBJECTS)
        self._subjects: dict[Hashable, _Subject] = {}
        self._ticked_s = self._busy_s = self._unseen_s = 0.0
        self.credit_s = 0.0
        self.is_working = self.closed = False
        rewriters.add(self)

    def tick(self, now_s: float) -> None:
        """With the lock."""
        passed_s, self._ticked_s = min(now_s - self._ticked_s, _LONGEST_TICK_S), now_s
        if self._library.online and any(line.open for line in self._log.work.values()):
            self._unseen_s += passed_s
            if self._unseen_s >= min(self._busy_s / _GLANCES_A_DOUBLING, _LONGEST_PAUSE_S):
                self.look(self._unseen_s)

    def look(self, seconds: float, tickets: Sequence[Ticket] = ()) -> None:
        """With the lock. The tickets, or else those that are queued now, stand for so much of the devices' time."""
        lines = self._log.work.values()
        queues = {
            line: [each for each in tickets if each.bound.line is line] if tickets else line.open for line in lines
        }
        busy = [(line, glance(own)) for line, own in queues.items() if own]
        self._glances += [(line, seen, seconds / len(busy)) for line, seen in busy]
        self._busy_s, self._unseen_s = self._busy_s + seconds, 0
        if not (self.is_working or self.closed):
            self.is_working = True
            self._crew.start(self._work)

    def prepare(self, launches: Sequence[Launch]) -> None:
        """Build the fused kernels that earlier runs have found for these, which are about to be made in this order."""
        if self._library.stored:
            known = [
                (line, launches[start : start + count])
                for start, first in enumerate(launches)
                for id, line in self._log.work.items()
                for count in (
                    self._library.outcomes.fusions(line.device, first.shape.tuning.source) if id in first.able else ()
                )
            ]
            for line, own in known:
                if own[1:] and len(list(stretches(seen := foreseen(own)))) == 1:
                    self._crew.start(partial(self._warm, line, seen, 0)).wait()

    def hurry(self) -> None:
        """From now on its trials may take any time."""
        self.credit_s, self._busy_s = math.inf, max(self._busy_s, LEAST_BUSY_S)

    @property
    def is_settled(self) -> bool:
        """Whether it has nothing left to try of what it has seen often enough."""
        return not (self.is_working or self._glances or self._candidates())

    def close(self) -> None:
        """It takes one build or run at most. No thread may be left in a driver when Python ends."""
        self.closed = True
        self._crew.drain()

    def rewrites(self) -> list[Rewrite]:
        return [
            Rewrite(tuple([shape.name for shape in each.shapes]), each.line.device.id, *each.search.describe())
            for each in list(self._subjects.values())
            if each.search.outcome.tried or each.search.outcome.finished
        ]

    def _work(self) -> None:
        runs: tuple[_Subject, DryRuns] | None = None
        try:
            while not self.closed and (subject := self._next()):
                if not (runs and runs[0] is subject):
                    runs = None  # its memory is free before the next is taken
                    opened = subject.search.open(partial(self._in_turn, subject.line))
                    runs = (subject, opened) if opened else None
                if runs:
                    self._try(*runs)
        except _Closed:
            pass
        except Exception:  # the program does not need it
            logging.getLogger("tandem").exception("an internal error; no more kernels are rewritten")
            self.closed = True
        finally:
            self.is_working = False

    def _next(self) -> _Subject | None:
        """If its trial can be paid for."""
        while self._glances:
            self._note(*self._glances.popleft())
        subject = max(self._candidates(), key=lambda each: each.promise, default=None)
        if not subject or self._busy_s < LEAST_BUSY_S:
            return None
        device, cost_s = subject.line.device, _TRIAL_RUNS * sum(subject.seconds)
        if not device.traits.is_gpu:
            cost_s += _BUILD_S / device.units + subject.search.nbytes / _CPU_BYTES_A_SECOND
        return subject if cost_s <= self.credit_s else None

    def _note(self, line: Line, seen: list[Seen], seconds: float) -> None:
        self.credit_s += SHARE * seconds
        own_s = {shape: shape.timing.seconds(line.device.id, 1, False) for shape in {each.shape for each in seen}}
        scale = seconds / max(_LAUNCH_S, sum([own_s[each.shape] + _LAUNCH_S for each in seen]))
        for run, fusable in stretches(seen):
            if fusable[1:]:
                self._warm(line, fusable, scale * sum([own_s[each.shape] + _LAUNCH_S for each in run]))
            for each in run:
                if own_s[each.shape] > _WORTH_REWRITING_S and not (each.fused or each.shape.tuning.is_asked):
                    self._warm(line, [each], scale * own_s[each.shape])

    def _warm(self, line: Line, seen: Sequence[Seen], seconds: float) -> None:
        key = (line, *[each.shape for each in seen], pattern_of(each.buffers for each in seen))
        if not (subject := self._subjects.get(key)):
            if len(self._subjects) >= _MOST_SUBJECTS:
                del self._subjects[min(self._subjects, key=lambda each: self._subjects[each].heat_s)]
            subject = self._subjects[key] = _Subject(line, seen, self._library)
        subject.heat_s += seconds
        subject.sightings, subject.last_id = subject.sightings + (seen[0].id > subject.last_id), seen[0].id
        if subject.search.best and not subject.in_use:
            self._adopt(subject)
        elif seen[0].fused or not seen[1:]:
            self.credit_s += seconds * (subject.search.outcome.gain - 1) / 2

    def _is_hot(self, subject: _Subject) -> bool:
        return not subject.search.outcome.finished and subject.heat_s >= _LEAST_HEAT * self._busy_s

    def _candidates(self) -> list[_Subject]:
        """Heavy kernels are jammed before they are fused, and no kernel has more than a few sets of variants."""
        subjects = list(self._subjects.values())
        fused = {shape for each in subjects if each.shapes[1:] and each.in_use for shape in each.shapes}
        hot = [each for each in subjects if self._is_hot(each) and each.sightings >= _LEAST_SEEN]
        first = {each.shapes[0] for each in hot if each.search.heavy and not each.shapes[1:]} - fused
        begun = [each.shapes[0].costs for each in subjects if each.search.outcome.tried]
        return [
            each
            for each in hot
            if not (each.line.device.health.retired or (first if each.shapes[1:] else fused).intersection(each.shapes))
            and (each.search.outcome.tried or begun.count(each.shapes[0].costs) < _MOST_A_KERNEL)
        ]

    def _try(self, subject: _Subject, runs: DryRuns) -> None:
        device, before_s, start_s = subject.line.device, runs.spent_s, time.perf_counter() - runs.waited_s
        if subject.search.step(runs):
            self._adopt(subject)
        host_s = time.perf_counter() - runs.waited_s - start_s
        self.credit_s -= runs.spent_s - before_s + (0 if device.traits.is_gpu else host_s / device.units)

    def _adopt(self, subject: _Subject) -> None:
        search, device, first, subject.in_use = subject.search, subject.line.device, subject.shapes[0], True
        assert search.best
        if not subject.shapes[1:]:
            first.tuning.rewrite(device.id, search.best)
            return self._log.guard.run(lambda: None if self._log.trouble else self._log.retract_all())
        try:
            kernel = device.resources.programs.kernel(search.best.text, first.layout.source.options, first.name)
        except DEVICE_ERRORS:
            return None
        fused = FusedKernel(kernel, search.launches.range(search.best, device.traits), subject.seconds)
        saved_s = sum(subject.seconds) * (1 - 1 / search.outcome.gain)
        return self._log.guard.run(expect, subject.line, subject.shapes, search.launches.pattern, Fused(fused, saved_s))

    def _in_turn(self, line: Line, work: Work) -> list[Event]:
        """Between two of the program's launches."""
        while (outcome := self._log.guard.run(self._enqueue, line, work)) is None:
            time.sleep(0.001)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _enqueue(self, line: Line, work: Work) -> list[Event] | Exception | None:
        if self.closed:
            return _Closed()
        if line.waiting or self._log.trouble:
            return None
        try:
            lane = line.device.resources.queues[0]
            lane.switch_to(lane.pair[True])
            return work(lane.pair[True])
        except DEVICE_ERRORS as error:
            return error
