"""Launches a bound job's entries: those outside loops together, and those inside one by one."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.api.arrays import Array
from runtime.api.runtime import Runtime
from runtime.api.task import Task
from runtime.devices.pinning import LEAST_LOCKED_BYTES
from runtime.engine.dependencies import Span
from runtime.errors import InputError, located
from runtime.execute.admission import require_device
from runtime.execute.launches import Launch
from runtime.job.loops import Snapshot, swaps
from runtime.job.model import Loop, Step
from runtime.jobrun.bound_job import Arrays, BoundJob, walk

KEPT_LAUNCHES = 200_000  # of loops, in the history
_HARDLY_NOTICED_S = 0.001

Saver = Callable[[str, NDArray[Any]], None]


class JobRun:
    def __init__(self, rt: Runtime, bound: BoundJob, save: Saver | None) -> None:
        self._rt, self._session, self._bound, self._save = rt, rt.session, bound, save
        plain = {name: bound.arrays[name] for name in bound.images}  # an image does not stay on a device
        self._named: dict[str, Array | NDArray[Any]] = {
            name: plain[name] if name in plain else Array(rt.session, array, bound.buffers[name].blank)
            for name, array in bound.arrays.items()
        }
        self._outputs, self._looped = bound.outputs, 0
        self._batched: list[tuple[Launch, Task]] = []
        self.tasks: list[tuple[int, Step, Task]] = []  # with their entries
        sections = groupby(enumerate(bound.job.steps), key=lambda pair: isinstance(pair[1], Loop))
        self._sections = [(looping, list(entries)) for looping, entries in sections]
        self._send_home(len(self._sections) == 1 and not self._sections[0][0])

    @property
    def _lasting(self) -> dict[str, Array]:
        return {name: array for name, array in self._named.items() if isinstance(array, Array)}

    def check(self) -> list[tuple[int, Launch]]:
        launches = []
        for task, step in self._bound.samples:
            with located(step.place):
                launches.append((task, self._bound.admitted(step, self._named)))
        by_entry = dict(launches)
        for task, step in self._bound.samples:
            for leader in step.after:
                by_entry[leader].ties += (Span(-leader - 2, -leader - 1, True),)
                by_entry[task].ties += (Span(-leader - 2, -leader - 1, False),)
        return launches

    def prepare(self, launches: Sequence[tuple[int, Launch]]) -> None:
        locks = any(device.locks_pages for device in self._rt.hardware)
        for name, array in self._lasting.items():  # locking these takes less time than setting up the staging
            crosses = name in self._outputs or not array.buffer.residence.blank
            array.buffer.pinned = locks and crosses and array.nbytes >= LEAST_LOCKED_BYTES
        self._spare_gpus([launch for _, launch in launches])
        self._session.submit([launch for _, launch in launches], together=True, starts=False)
        for (_, step), (_, launch) in zip(self._bound.samples, launches, strict=True):
            with located(step.place):
                require_device(launch, self._rt.hardware)
        self._session.rewriter.prepare([launch for _, launch in launches])

    def _spare_gpus(self, launches: Sequence[Launch]) -> None:
        """Opening one takes longer than a job that a CPU would hardly notice."""
        devices, assessor = self._rt.hardware, self._session.assessor
        cpu = next((device.id for device in devices if device.info.kind == "cpu"), None)
        if cpu and assessor.goes_by == "cost" and not any(cpu in launch.refused for launch in launches):
            each_s = sum([launch.shape.timing.seconds(cpu, 1, False) for launch in launches])
            if max(1, self._bound.job.launches) * each_s < _HARDLY_NOTICED_S:
                assessor.spared = frozenset([each.id for each in devices if each.traits.is_gpu and not each.is_open])

    def lock_pages(self, launches: Sequence[tuple[int, Launch]]) -> None:
        able = {id for _, launch in launches for id in launch.able}
        for device in self._rt.hardware:
            for array in self._lasting.values() if device.id in able and device.is_open else ():
                if array.buffer.pinned:
                    device.resources.pinned.lock(array.buffer.owner)

    def run(self, launches: Sequence[tuple[int, Launch]]) -> Arrays:
        prepared, saves = dict(launches), Counter[str]()
        for looping, entries in self._sections:
            self._send_home(not looping and entries is self._sections[-1][1])
            if looping:
                for task, entry in entries:
                    self._one_by_one(task, entry, saves)
                    prepared = {} if swaps(entry) else prepared
                continue
            steps = [(task, step) for task, step in entries if isinstance(step, Step)]
            # Unless the loops have swapped its buffers.
            batch = [prepared.get(task) or self._bound.admitted(step, self._named) for task, step in steps]
            placed = self._session.submit(batch, together=True)
            for launch in batch:
                require_device(launch, self._rt.hardware)
            tasks = [Task(self._session, each) for each in placed]
            self.tasks += [(*entry, task) for entry, task in zip(steps, tasks, strict=True)]
            self._batched += zip(batch, tasks, strict=True)
        outputs = {name: self._named[name] for name in self._outputs}
        homeward = [array.buffer for array in outputs.values() if isinstance(array, Array)]
        self._session.drain(homeward)
        self._session.failures.raise_first()
        for buffer in homeward:
            if buffer.residence.lost and buffer.error:
                raise buffer.error
        return {name: array.backing if isinstance(array, Array) else array for name, array in outputs.items()}

    def _one_by_one(self, task: int, entry: Step | Loop, saves: Counter[str]) -> None:
        bound, named = self._bound, self._named
        for step in walk(entry, named, saves):
            if isinstance(step, Snapshot):
                if self._save:
                    if not isinstance(saved := named[step.buffer], Array):
                        self._rt.wait()
                    self._save(step.name, np.asarray(saved))
                continue
            try:
                started = bound.launch(step, named)
            except InputError as error:
                raise InputError(f"{step.place}: {error}") from None
            self._looped += 1
            if self._looped <= KEPT_LAUNCHES:
                self.tasks.append((task, step, started))
            if self._looped % 256 == 0:
                self._session.failures.raise_first()

    def _send_home(self, outputs: bool) -> None:
        for name, array in self._lasting.items():
            array.buffer.homeward = outputs and name in self._outputs

    def progress(self) -> float:
        """Each launch counts the same."""
        done = sum(
            math.prod(record.size) / launch.shape.items for launch, task in self._batched for record in task.history
        )
        return (self._looped + done) / max(1, self._bound.job.all_launches)

    def release(self) -> None:
        for array in self._lasting.values():
            array.buffer.homeward = False
            array.discard()
        self._session.tidy_up()
        self._session.executor.always_timed, self._session.assessor.spared = False, frozenset()
