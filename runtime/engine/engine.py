"""Takes events, asks the selector, and says what to run."""

import math
import traceback
from collections.abc import Iterable, Mapping, Sequence

from runtime.engine.board import BadPlacement, Board
from runtime.engine.dependencies import Dependencies
from runtime.engine.estimates import Link
from runtime.engine.graph import Node
from runtime.engine.messages import Cancelled, ChunkDone, Event, Finished, Instruction, Submission, Submitted, Woken
from runtime.errors import Dropped, SelectorError
from schedulers import Device, Drop, Placement, Selector, WakeAt


class Engine:
    """One thread at a time may call it. Each device must be given its placements in the order returned."""

    def __init__(
        self,
        devices: Sequence[Device],
        links: Mapping[str, Link],
        selector: Selector,
        name: str,
        lockstep: bool = False,
    ) -> None:
        """With `lockstep` the selector is asked only on an idle machine, so timing cannot sway it."""
        self._selector, self._name, self._lockstep = selector, name, lockstep
        self._board = Board(devices, links)
        self._dependencies = Dependencies()
        self._wake_s = math.inf
        self._out: list[Instruction] = []

    def handle(self, event: Event, now_s: float) -> list[Instruction]:
        self._out = []
        self._board.advance(now_s)
        if self._wake_s <= self._board.now_s or isinstance(event, Woken):
            self._wake_s = math.inf
        match event:
            case Submitted(submissions):
                for submission in submissions:
                    self._submit(submission)
                self._board.survey()
            case ChunkDone(placement, error):
                self._board.release(placement)
                node = self._board.nodes[placement.task.id]
                node.running -= 1
                node.alone_s.pop(placement.device.id, None)
                self._settle(node, error)
            case Cancelled(error):
                self._abandon(error)
        self._schedule()
        return self._out

    def waits(self, task: int) -> bool:
        """Whether a placed task is queued behind one that it depends on."""
        return self._board.nodes[task].waits_for > 0

    def failure(self, task: int) -> BaseException | None:
        """Why a placed task should not be started after all, such as the failure of one that it is queued behind."""
        return self._board.nodes[task].error

    def _submit(self, submission: Submission) -> None:
        task, spans, work, kind = submission
        node = Node(task, spans, work, [(0, task.groups)])
        for earlier in self._dependencies.add(task.id, spans):
            node.follow(self._board.nodes[earlier])
        self._board.add(node, kind)
        self._board.offer(node)

    def _settle(self, first: Node, error: BaseException | None) -> None:
        """Finish the task if nothing of it is left, and then whatever ends with it."""
        first.error = first.error or error
        ended = [first] if self._over(first) else []
        for node in ended:
            self._board.remove(node)
            self._dependencies.remove(node.task.id, node.spans)
            self._out.append(Finished(node.task, node.error))
            for follower in node.followers:
                follower.leader_ended(node)
                if self._over(follower):
                    ended.append(follower)
                else:
                    self._board.offer(follower)

    def _over(self, node: Node) -> bool:
        if node.error:
            self._board.withdraw(node)
        return not (node.running or node.waits_for or (node.unplaced and not node.error))

    def _abandon(self, error: BaseException) -> None:
        """Fail every task that is not fully placed. Chunks that are under way still end first."""
        for node in list(self._board.nodes.values()):
            if node.task.id in self._board.nodes and node.unplaced:
                self._settle(node, error)

    def _schedule(self) -> None:
        board = self._board
        if self._lockstep:
            if not board.idle:
                return
            board.forget_order()
        try:
            while board.has_work and self._ask():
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
                self._board.nodes[placed.task.id].error = error
        self._abandon(error)

    def _ask(self) -> bool:
        """Whether the selector placed or dropped anything."""
        placed = False
        answers = self._selector(self._board) or ()
        for answer in list(answers) if isinstance(answers, Iterable) else [answers]:
            if isinstance(answer, Placement):
                self._board.place(answer)
                self._out.append(answer)
                placed = True
            elif isinstance(answer, Drop):
                first, *_ = nodes = self._board.dropped(answer.request)
                error = Dropped(
                    f"the request with task {first.task.id} ({first.task.name}) was dropped: {answer.reason}"
                )
                for node in nodes:
                    if node.task.id in self._board.nodes:
                        self._settle(node, error)
                placed = True
            elif not isinstance(answer, WakeAt):
                raise BadPlacement(f"returned {answer!r} where a Placement, a WakeAt or a Drop was due")
            elif self._board.now_s < answer.time_s < self._wake_s:
                self._wake_s = answer.time_s
                self._out.append(answer)
        return placed
