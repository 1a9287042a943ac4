"""Takes events, asks the selector, and says what to run."""

import math
import traceback
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from runtime.engine.board import BadPlacement, Board
from runtime.engine.dependencies import Dependencies
from runtime.engine.estimates import Link
from runtime.engine.graph import Node
from runtime.engine.loops import Decision, Family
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
        self._board = Board(devices, links, reuses=not lockstep)
        self._dependencies = Dependencies()
        self._wake_s = math.inf
        self._out: list[Instruction] = []
        self._placeable = deque[Node]()  # whose leaders have all been placed, so that a decision may stand for them
        self._undecided: dict[Family, deque[Node]] = {}  # those that none did stand for

    def handle(self, event: Event, now_s: float) -> list[Instruction]:
        self._out = []
        self._board.advance(now_s)
        if self._wake_s <= self._board.now_s or isinstance(event, Woken):
            self._wake_s = math.inf
        match event:
            case Submitted(submissions, taken_s):
                self._board.occupy(taken_s)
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

    @property
    def era(self) -> int:
        return self._board.era

    def revoke_decisions(self) -> None:
        self._board.era += 1

    def decision(self, task: int) -> Decision | None:
        """Of a task that has been placed in full."""
        return self._board.nodes[task].decision

    def failure(self, task: int) -> BaseException | None:
        """Why a placed task should not be started after all, such as the failure of one that it is queued behind."""
        return self._board.nodes[task].error

    def _submit(self, submission: Submission) -> None:
        task, spans, work, kind, family, follows = submission
        node = Node(task, spans, work, [(0, task.groups)], family, follows)
        for earlier in self._dependencies.add(task.id, spans):
            node.follow(self._board.nodes[earlier])
        self._board.add(node, kind)
        self._board.offer(node)
        if family and not node.unplaced_leaders:
            self._placeable.append(node)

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
            self._reuse_decisions()
            while board.has_work and self._ask():
                self._reuse_decisions()
            if not board.nodes:
                self._undecided = {}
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

    def _reuse_decisions(self) -> None:
        while self._placeable:
            node = self._placeable.popleft()
            if node.family and not self._reuse(node) and node.unplaced and not node.error:
                self._undecided.setdefault(node.family, deque()).append(node)

    def _reuse(self, node: Node) -> bool:
        if decision := self._board.standing(node):
            node.decision, decision.left = decision, decision.left - 1
            for start, stop, device in decision.cuts:
                self._place(Placement(node.task, start, stop, device))
        return bool(decision)

    def _place(self, placement: Placement) -> Node:
        node = self._board.place(placement)
        self._out.append(placement)
        if not node.unplaced:
            self._placeable += [each for each in node.followers if each.family and not each.unplaced_leaders]
        return node

    def _share_decision(self, family: Family) -> None:
        """With the like tasks that wait, oldest first, for as long as it stands for them."""
        waiting = self._undecided.get(family, deque())
        while waiting and (waiting[0].placements or waiting[0].error or self._reuse(waiting[0])):
            waiting.popleft()
        if not waiting:
            self._undecided.pop(family, None)

    def _blame(self, error: SelectorError) -> None:
        for placed in self._out:  # these may be the last of the work, and someone must see the error
            if isinstance(placed, Placement):
                self._board.nodes[placed.task.id].error = error
        self._abandon(error)

    def _ask(self) -> bool:
        """Whether the selector placed or dropped anything."""
        placed, decided = False, list[Family]()
        answers = self._selector(self._board) or ()
        for answer in list(answers) if isinstance(answers, Iterable) else [answers]:
            if isinstance(answer, Placement):
                self._board.check(answer)
                if (node := self._place(answer)).family and node.decision:
                    decided.append(node.family)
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
        for family in decided:
            self._share_decision(family)
        return placed
