"""Launches a bound job's entries: together through the engine, or one by one."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.api import admission
from runtime.api.arrays import Array
from runtime.api.bound_job import Arrays, BoundJob, walk
from runtime.api.request import Request
from runtime.api.runtime import Runtime
from runtime.api.task import Task
from runtime.devices.pinning import LEAST_LOCKED_BYTES
from runtime.engine.dependencies import Span
from runtime.errors import InputError, located
from runtime.job.loops import Snapshot, swaps
from runtime.job.model import Loop, Step

KEPT_LAUNCHES = 200_000  # of loops, in the history

Saver = Callable[[str, NDArray[Any]], None]


class JobRun:
    def __init__(self, rt: Runtime, bound: BoundJob, save: Saver | None) -> None:
        self._rt, self._launcher, self._bound, self._save = rt, rt.launcher, bound, save
        plain = {name: bound.arrays[name] for name in bound.images}  # an image does not stay on a device
        self._named: dict[str, Array | NDArray[Any]] = {
            name: plain[name] if name in plain else Array(rt.launcher, array, bound.buffers[name].blank)
            for name, array in bound.arrays.items()
        }
        self._outputs, self._looped = bound.outputs, 0
        self._batched: list[tuple[Request, Task]] = []
        self._brief: set[int] = set()  # the first entries of the batches that are not worth the engine
        self.tasks: list[tuple[int, Step, Task]] = []  # with their entries
        sections = groupby(enumerate(bound.job.steps), key=lambda pair: isinstance(pair[1], Loop))
        self._sections = [(looping, list(entries)) for looping, entries in sections]
        self._send_home(len(self._sections) == 1 and not self._sections[0][0])

    @property
    def _lasting(self) -> dict[str, Array]:
        return {name: array for name, array in self._named.items() if isinstance(array, Array)}

    def check(self) -> list[tuple[int, Request]]:
        requests = []
        for task, step in self._bound.samples:
            with located(step.place):
                requests.append((task, self._bound.request(step, self._named)))
                self._launcher.check(requests[-1][1])
        by_entry = dict(requests)
        for task, step in self._bound.samples:
            for leader in step.after:
                by_entry[leader].ties += (Span(-leader - 2, -leader - 1, True),)
                by_entry[task].ties += (Span(-leader - 2, -leader - 1, False),)
        return requests

    def prepare(self, requests: Sequence[tuple[int, Request]]) -> None:
        locks = any(device.locks_pages for device in self._rt.hardware)
        for name, array in self._lasting.items():  # locking these takes less time than setting up the staging
            crosses = name in self._outputs or not array.datum.blank
            array.datum.pinned = locks and crosses and array.nbytes >= LEAST_LOCKED_BYTES
        by_entry, self._launcher.common.one_off = dict(requests), not self._bound.job.launches
        self._launcher.spare_gpus([request for _, request in requests], max(1, self._bound.job.launches))
        with self._launcher.holding([request for _, request in requests]) as held:
            self._launcher.prepare(held)
            for looping, entries in self._sections:
                if not looping and self._launcher.are_brief([by_entry[task] for task, _ in entries]):
                    self._brief.add(entries[0][0])
        for (_, step), (_, request) in zip(self._bound.samples, requests, strict=True):
            with located(step.place):
                admission.require_device(request, self._rt.hardware)

    def lock_pages(self, requests: Sequence[tuple[int, Request]]) -> None:
        able = {id for _, request in requests for id in request.able}
        for device in self._rt.hardware:
            for array in self._lasting.values() if device.id in able and device.is_open else ():
                if array.datum.pinned:
                    device.resources.pinned.lock(array.datum.owner)

    def run(self, requests: Sequence[tuple[int, Request]]) -> Arrays:
        prepared, saves = dict(requests), Counter[str]()
        for looping, entries in self._sections:
            self._send_home(not looping and entries is self._sections[-1][1])
            if looping or entries[0][0] in self._brief:
                for task, entry in entries:
                    self._one_by_one(task, entry, saves)
                    prepared = {} if swaps(entry) else prepared
                continue
            steps = [step for _, step in entries if isinstance(step, Step)]
            batch = [prepared[task] for task, _ in entries] if prepared else self._prepared_again(steps)
            started = self._launcher.submit(batch)
            self.tasks += zip([task for task, _ in entries], steps, started, strict=True)
            self._batched += zip(batch, started, strict=True)
        self._send_home(True)
        self._rt.wait()
        outputs = {name: self._named[name] for name in self._outputs}
        for array in outputs.values():
            if isinstance(array, Array):
                self._launcher.bring_home(array.datum)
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
            if self._looped <= KEPT_LAUNCHES or step is entry:
                self.tasks.append((task, step, started))
            if self._looped % 256 == 0:
                self._launcher.keep_pace()

    def _prepared_again(self, steps: Sequence[Step]) -> list[Request]:
        """With the buffers as the loops have swapped them."""
        batch = [self._bound.request(step, self._named) for step in steps]
        for request in batch:
            self._launcher.check(request)
        with self._launcher.holding(batch):
            self._launcher.prepare(batch)
        return batch

    def _send_home(self, outputs: bool) -> None:
        for name, array in self._lasting.items():
            array.datum.homeward = outputs and name in self._outputs

    def progress(self) -> float:
        """Each launch counts the same."""
        done = sum(
            math.prod(record.size) / request.shape.items for request, task in self._batched for record in task.history
        )
        return (self._looped + done) / max(1, self._bound.job.all_launches)

    def release(self) -> None:
        for array in self._lasting.values():
            array.datum.homeward = False
            array.discard()
        self._launcher.leave()
        self._launcher.common.one_off = False
        self._launcher.direct.always_timed, self._launcher.common.spared = False, frozenset()
