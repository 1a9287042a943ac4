"""Takes events, asks the selector, and says what to run."""

import math
import threading
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from runtime.engine.board import BadPlacement, Board
from runtime.engine.dependencies import Dependencies, Span
from runtime.engine.messages import Cancelled, ChunkDone, Event, Finished, Instruction, Submitted, Woken
from runtime.errors import SelectorError
from schedulers import Device, Placement, Selector, Task, WakeAt


@dataclass(slots=True)
class _Open:
    """A task that has not finished."""

    task: Task
    spans: Sequence[Span]
    waits_for: int
    followers: "list[_Open]" = field(default_factory=list)
    running: int = 0
    error: BaseException | None = None


class Engine:
    def __init__(self, devices: Sequence[Device], selector: Selector, name: str, lockstep: bool = False) -> None:
        """With `lockstep` the selector is asked only on an idle machine, so timing cannot sway it."""
        self._selector, self._name, self._lockstep = selector, name, lockstep
        self._lock = threading.Lock()
        self._board = Board(devices)
        self._dependencies = Dependencies()
        self._open: dict[int, _Open] = {}
        self._wake_s = math.inf
        self._out: list[Instruction] = []

    def handle(self, event: Event, now_s: float) -> list[Instruction]:
        with self._lock:
            self._out = []
            self._board.now_s = now_s = max(now_s, self._board.now_s)
            if self._wake_s <= now_s or isinstance(event, Woken):
                self._wake_s = math.inf
            match event:
                case Submitted(tasks):
                    for task, spans in tasks:
                        self._submit(task, spans)
                case ChunkDone(placement, error):
                    self._board.release(placement.device)
                    entry = self._open[placement.task.id]
                    entry.running -= 1
                    self._settle(entry, error)
                case Cancelled(error):
                    self._abandon(error)
            self._schedule()
            return self._out

    def _submit(self, task: Task, spans: Sequence[Span]) -> None:
        self._board.largest_items = max(task.items, self._board.largest_items if self._open else 0)
        earlier = self._dependencies.add(task.id, spans)
        self._open[task.id] = entry = _Open(task, spans, len(earlier))
        for other in earlier:
            self._open[other].followers.append(entry)
        if not earlier:
            self._board.offer(task)

    def _settle(self, first: _Open, error: BaseException | None) -> None:
        """Finish the task if nothing of it is left, and then whatever fails with it."""
        first.error = first.error or error
        if first.error:
            self._board.withdraw(first.task)
        if first.running or first.waits_for or self._board.unplaced(first.task):
            return
        ended = [first]
        for entry in ended:
            del self._open[entry.task.id]
            self._dependencies.remove(entry.task.id, entry.spans)
            self._out.append(Finished(entry.task, entry.error))
            for follower in entry.followers:
                follower.waits_for -= 1
                follower.error = follower.error or entry.error
                if follower.waits_for == 0 and follower.error:
                    ended.append(follower)
                elif follower.waits_for == 0:
                    self._board.offer(follower.task)

    def _abandon(self, error: BaseException) -> None:
        """Fail every task that is not fully placed. Chunks that are under way still end first."""
        for entry in list(self._open.values()):
            if entry.task.id in self._open and (entry.waits_for or self._board.unplaced(entry.task)):
                self._settle(entry, error)

    def _schedule(self) -> None:
        board = self._board
        if self._lockstep:
            if not board.idle:
                return
            board.forget_order()
        try:
            while len(board.ready) and self._ask():
                pass
            if len(board.ready) and board.idle and self._wake_s == math.inf:
                task = next(iter(board.ready))
                raise BadPlacement(f"left every device idle while task {task.id} ({task.name}) was ready")
        except BadPlacement as problem:
            self._blame(SelectorError(f"selector {self._name} {problem}"))
        except (Exception, SystemExit) as problem:
            frame = traceback.extract_tb(problem.__traceback__)[-1]
            error = SelectorError(f"selector {self._name} raised {problem!r} at {frame.filename}:{frame.lineno}")
            error.__cause__ = problem
            self._blame(error)

    def _blame(self, error: SelectorError) -> None:
        for placed in self._out:  # these may be the last of the work, and someone must see the error
            if isinstance(placed, Placement):
                self._open[placed.task.id].error = error
        self._abandon(error)

    def _ask(self) -> bool:
        """Whether the selector placed anything."""
        placed = False
        answers = self._selector(self._board) or ()
        for answer in list(answers) if isinstance(answers, Iterable) else [answers]:
            if isinstance(answer, Placement):
                self._board.place(answer)
                self._open[answer.task.id].running += 1
                self._out.append(answer)
                placed = True
            elif not isinstance(answer, WakeAt):
                raise BadPlacement(f"returned {answer!r} where a Placement or a WakeAt was due")
            elif self._board.now_s < answer.time_s < self._wake_s:
                self._wake_s = answer.time_s
                self._out.append(answer)
        return placed
