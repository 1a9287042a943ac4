"""Sends each launch directly to a device or through the engine. Only one of the two has work at a time."""

import math
import threading
import time
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from runtime.access.source import Source
from runtime.api import admission, lifetime
from runtime.api.blocks import Episode
from runtime.api.common import Common
from runtime.api.direct import Direct
from runtime.api.dispatcher import Dispatcher
from runtime.api.habits import Habits
from runtime.api.recording import Recording
from runtime.api.request import Request
from runtime.api.routing import TINY_S, Route, Router
from runtime.api.task import Task
from runtime.devices.device import Device
from runtime.devices.loading import FORKED
from runtime.devices.residence import Datum
from runtime.devices.stream import Tokens, wait_for
from runtime.engine.engine import Engine
from runtime.errors import DataLost, RunError
from runtime.interrupts import Uninterrupted
from runtime.memory.failures import spoiling
from runtime.memory.inputs import Inputs, wait_to_use
from runtime.memory.locks import Use, write_locks
from runtime.plan.memory import address_of
from runtime.plan.validity import HOME

_TICK_S = 0.005
_QUIET_TICKS, _IDLE_TICKS = 4, 40  # with no launch, after which a stream is settled, and closed
_LOOP = 4  # pending launches of one kernel
_PATIENCE_S = 0.02
_TASK_S = 0.0005  # of Python, for each task in the engine
_BACKLOG = 1024  # tasks


class Launcher:
    def __init__(self, devices: Sequence[Device], engine: Engine, common: Common, policy: admission.Policy) -> None:
        self.devices, self.common, self.closed, self.forked = devices, common, False, False
        self._router = Router(devices, common.costs, policy)
        self._dispatcher = Dispatcher(devices, engine, common)
        self._poked = threading.Event()
        self.direct = Direct(devices, common, self.settle, self._poked.set, self._watch)
        self.habits = Habits(common, self.direct, lambda: self._dispatcher.idle and not self.closed)
        self._homes: dict[Source, str] = {}  # the devices that have the variables of these programs
        self._watcher: threading.Thread | None = None
        self.recordings: dict[int, Recording] = {}  # by thread
        self.inputs, common.registry.borrower = Inputs(self, common.failures), self
        write_locks.borrowers.add(id(self))
        self._sign_off = weakref.finalize(self, write_locks.borrowers.discard, id(self))
        self._sign_off.atexit = False
        lifetime.launchers.add(self)

    def check(self, request: Request) -> None:
        self.check_open()
        admission.check(request, self.devices)
        if request.launch.layout.summary.keeps_state:
            admission.keep_with_state(request, self.devices, self._homes)

    def check_open(self) -> None:
        if self.closed:
            raise RunError(FORKED if self.forked else "this Runtime is closed")

    def prepare(self, requests: Sequence[Request]) -> None:
        """Build, for requests whose arrays are held. Without the lock."""
        admission.prepare(requests, self.devices, self.common, self._router.policy)

    def start(self, request: Request, key: Hashable = None, tokens: Tokens = (), sweep: bool = False) -> Task:
        """`key` and `tokens` let a direct launch be repeated; with `sweep`, with other sizes and indices too."""
        common = self.common
        self.check(request)
        try:
            with common.lock, Uninterrupted():
                common.registry.bury()
                common.registry.hold(request)
                if any(datum.overlaps for datum in request.data):  # perhaps only with arrays that are gone
                    self.direct.close()
                if failed := self._inherited_failure([request]):
                    return failed
                usual = self._dispatcher.idle and not (self.closed or self._rolled(key, request))
                if usual and (route := self._router.known_route(request)) and self._may_join(request, route):
                    return self.direct.first(request, route, key, tokens, sweep)
            self.prepare([request])
            admission.require_device(request, self.devices)
            if common.costs.frozen:
                self._dispatcher.drain()
            with common.lock:
                self._wait_out_a_loop(request)
                with Uninterrupted():
                    if failed := self._inherited_failure([request]):  # a task has failed meanwhile
                        return failed
                    route = self._router.new_route(request) if self._dispatcher.idle and not self.closed else None
                    if route and self._may_join(request, route):
                        return self.direct.first(request, route, key, tokens, sweep)
                    return self._submit([request])[0]
        finally:
            if request.data and not request.started:
                with common.lock, Uninterrupted():
                    common.registry.release(request)
            common.conclude_due()

    def submit(self, requests: Sequence[Request]) -> list[Task]:
        """Prepared requests, through the engine, all at once."""
        if self.common.costs.frozen:
            self._dispatcher.drain()
        with self.common.lock, Uninterrupted():
            self.check_open()
            for request in requests:
                self.common.registry.hold(request)
            if failed := self._inherited_failure(requests):
                for request in requests:
                    self.common.registry.release(request)
            tasks = [failed] * len(requests) if failed else self._submit(requests)
        self.common.conclude_due()
        return tasks

    def idle_task(self, uses: Sequence[Use]) -> Task:
        """For a launch with no work-items, which still takes its turn. It has no history, and so needs no number."""
        wait_to_use(uses)
        (task := Task(-1, self.common.failures)).conclude(None)
        return task

    def _inherited_failure(self, requests: Sequence[Request]) -> Task | None:
        """Held launches fail if one reads an array that a failure has left undefined."""
        failures = self.common.failures
        if not (failures.spoiled or any(datum.error for request in requests for datum in request.data)):
            return None
        claims = [(datum, request.claims[index]) for request in requests for index, datum in enumerate(request.data)]
        for datum, claim in dict(reversed(claims)).items():  # each one's first
            error = datum.error if datum.lasting else failures.spoiler(datum.address, datum.address + datum.nbytes)
            if error and claim.needed:
                with self.common.lock:
                    self.direct.close()
                    return self.common.failed_task(error, [each for each, claim in claims if claim.written])
        return None

    @contextmanager
    def holding(self, requests: list[Request]) -> Iterator[list[Request]]:
        with self.common.lock:
            for request in requests:
                self.common.registry.hold(request)
        try:
            yield requests
        finally:
            with self.common.lock:
                for request in requests:
                    self.common.registry.release(request)

    def lasting_datum(self, backing: NDArray[Any]) -> Datum:
        """With the lock."""
        self.common.registry.bury()
        datum = self.common.registry.datum(address_of(backing), backing.nbytes, backing)
        if datum.nbytes and (datum.overlaps or datum.holders > 1):  # it takes the place of an array that is gone
            self.direct.close()
        return datum

    def keep_pace(self) -> None:
        """For a caller with a long loop: wait until the engine has few tasks, and stop at a failure."""
        with self.common.lock:
            self._dispatcher.changed.wait_for(lambda: self._dispatcher.backlog < _BACKLOG)
            self.common.failures.raise_first()

    def spare_gpus(self, requests: Sequence[Request], times: int) -> None:
        """If making the requests so many times is all there is to do, and a CPU would hardly notice it."""
        cpu = next((device.id for device in self.devices if device.info.kind == "cpu"), None)
        if not cpu or self._router.policy != "earliest" or any(cpu in request.refused for request in requests):
            return
        with self.common.lock:
            if times * sum([request.shape.timing.seconds(cpu, 1, False) for request in requests]) < TINY_S:
                self.common.spared = frozenset([d.id for d in self.devices if d.traits.is_gpu and not d.is_open])

    def are_brief(self, requests: Sequence[Request]) -> bool:
        """Whether held requests would end sooner one by one than the engine could get through them."""
        return self._router.policy == "earliest" and self._router.total_s(requests) < TINY_S + _TASK_S * len(requests)

    def _submit(self, requests: Sequence[Request]) -> list[Task]:
        self.check_open()  # another thread may have closed it during the builds
        self.direct.interrupt()
        return self._dispatcher.submit(requests)

    def _rolled(self, key: Hashable, request: Request) -> bool:
        """Whether to choose a repeated launch's device afresh, as between blocks, counting what staying has cost."""
        direct = self.direct
        if not direct.stream or direct.budget > 0:
            return False
        known = direct.known.get(key)
        unbroken = len(direct.block.rows) if direct.block else 0
        beats = direct.roll(known.route.kernel_s if known else 0)
        if not known:
            return False
        launches = beats / known.beats
        if not known.stream.timed:
            request.shape.timing.starve(known.stream.device.id, known.route.kernel_s * launches)
        if known.lent:  # NumPy arrays would be copied anew after every wait, so only launches since then count
            launches = min(launches, unbroken)
        for datum in request.data:
            datum.regret_s += known.route.regret_s * launches
        return True

    def _may_join(self, request: Request, route: Route) -> bool:
        """Not if it is independent of the stream and would end sooner beside it."""
        stream = self.direct.stream
        if not stream or route.total_s < _TASK_S or stream.shares(request.data):
            return True
        ahead_s = self.direct.ahead_s
        return ahead_s < _TASK_S or (stream.device is route.device and ahead_s + route.total_s < route.rival_s)

    def _wait_out_a_loop(self, request: Request) -> None:
        """A loop of brief launches would never let the engine run dry, though it is faster without it."""
        dispatcher = self._dispatcher
        count = dispatcher.repeats[request.shape.costs]
        if count >= _LOOP and count & (count - 1) == 0 and self._router.is_brief(request):
            dispatcher.changed.wait_for(lambda: dispatcher.idle, _PATIENCE_S + count * TINY_S)

    def settle(self, episode: Episode | None = None) -> None:
        if self.forked:
            raise RunError(FORKED)
        with self.common.lock:
            if not (episode and episode.done):
                if threading.current_thread() is not self._watcher:
                    self.habits.observe()
                self.direct.settle()
        if self.common.due:
            self.common.conclude_due()

    def drain(self) -> None:
        self.settle()
        self._dispatcher.drain()

    def finish_submitted(self) -> None:
        """Unlike `drain`, it ends even if another thread goes on launching."""
        self.settle()
        self._dispatcher.join()

    @contextmanager
    def at_rest(self, datum: Datum) -> Iterator[None]:
        """Holds the lock, at a time when no task writes the array."""
        if self.forked:
            raise RunError(FORKED)
        try:
            with self.common.lock:
                self._dispatcher.changed.wait_for(lambda: not datum.writers)
                self.direct.settle()
                if datum.error:
                    self.common.failures.raise_seen(datum.error)
                try:
                    yield
                except DataLost:
                    self.direct.close()
                    raise
        finally:
            self.common.conclude_due()

    def bring_home(self, datum: Datum) -> None:
        with self.at_rest(datum):
            if datum.valid.missing(HOME, datum.everything):
                self.direct.close()
                datum.bring_home(datum.everything)

    def cancel(self, until_s: float) -> bool:
        """Start nothing more. Returns whether what had started has ended in time."""
        self.closed = True
        self._poked.set()
        if not self.common.lock.acquire(timeout=lifetime.GRACE_S):  # a thread may be waiting for a device with it
            return False
        try:
            self._dispatcher.cancel()
        finally:
            self.common.lock.release()
        while (block := self.direct.block) or not self._dispatcher.idle:
            if time.perf_counter() > until_s:
                return False
            if block:
                block.episode.poll()
            time.sleep(_TICK_S / 10)
        return True

    def disown(self) -> None:
        """In a forked child, which has none of the threads that may have held its locks."""
        self.closed = self.forked = True
        self.common.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.direct.budget, error = 0, RunError(FORKED)
        self._dispatcher.disown(error)
        for task in self.direct.block.episode.end(error) if self.direct.block else ():
            task.conclude(error)

    def salvage(self) -> list[str]:
        """For a process that is about to end, so without the lock. Names what may be running, and where."""
        placed = [own[0] for own in self._dispatcher.placed.copy().values() if own]
        running = [f"{each.task.name} on {each.device.id}" for each in placed]
        if (stream := self.direct.stream) and (names := self.direct.salvage()):
            running.append(f"{' or '.join(names)} on {stream.device.id}")
        self.common.costs.save()
        return running

    def close(self, patience_s: float = math.inf) -> None:
        """A kernel that runs for longer than that keeps its arrays and its device."""
        if self.forked:
            return
        while not self.cancel(time.perf_counter() + patience_s):
            if patience_s < math.inf:
                return
        with self.common.lock:
            self.direct.close()
        for device in self.devices:
            device.close()
        self.common.registry.sightings.clear()
        self.inputs.clear()
        self._sign_off()
        spoiling.pop(self.common.failures, None)
        self.leave()

    def leave(self) -> None:
        """Let go of all that no task or live array needs, and save the timings."""
        with self.common.lock, Uninterrupted():
            self._tidy()
        self.common.conclude_due()

    def _tidy(self) -> None:
        self.direct.close()
        self.common.registry.bury()
        self.common.costs.save()

    def _watch(self) -> None:
        if not self._watcher:
            self._watcher = threading.Thread(target=self._see_out, name="tandem-direct", daemon=True)
            self._watcher.start()

    def _see_out(self) -> None:
        """Settles direct launches that nobody waits for. Waking a thread for each would cost more than they take."""
        common, direct, seen, idle = self.common, self.direct, -1, 0
        while True:
            self._poked.wait(_TICK_S)
            self._poked.clear()
            idle, seen = idle + 1 if seen == common.next_id else 0, common.next_id
            if (block := direct.block) and (idle >= _QUIET_TICKS or block.episode.wanted):
                with common.lock:
                    markers = direct.markers()
                wait_for(markers)
                if seen == common.next_id or block.episode.wanted:
                    self.settle(block.episode)
            elif idle > _IDLE_TICKS or self.closed:
                with common.lock:
                    if not direct.block:
                        self._watcher = None
                        self._tidy()
                        return
