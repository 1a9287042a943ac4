"""The object that users hold."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

import schedulers
from runtime.access.source import Source, load_source
from runtime.api import admission, selectors
from runtime.api.dispatcher import Dispatcher
from runtime.api.kernel import Kernel, Request
from runtime.api.task import Task
from runtime.devices.choice import choose
from runtime.engine.engine import Engine
from runtime.engine.history import ChunkRecord
from runtime.errors import InputError, RunError

_PAGE = 4096


class Runtime:
    """Runs kernels on the machine's devices. See docs/python.md."""

    def __init__(
        self,
        select: str | schedulers.Selector = selectors.DEFAULT,
        *,
        select_options: Mapping[str, object] | None = None,
        devices: str | Sequence[str] | None = None,
        standin_gpu: bool | int = False,
        memory_cap: int | None = None,
        reproducible: bool = False,
    ) -> None:
        if memory_cap is not None and not (isinstance(memory_cap, Integral) and memory_cap > 0):
            raise InputError(f"the memory cap must be a positive number of bytes, not {memory_cap!r}")
        selector, self.selector = selectors.load_selector(select, select_options or {})
        self._follows_class = isinstance(select, str) and select in selectors.SEEDS
        self._reproducible, self._closed = reproducible, False
        self.hardware, _ = choose(devices, max(0, int(standin_gpu or 0)), memory_cap)
        self.devices = tuple(device.info for device in self.hardware)
        self._dispatcher = Dispatcher(self.hardware, Engine(self.devices, selector, self.selector, reproducible))
        self._kernels: dict[tuple[Source, str], Kernel] = {}

    def kernel(
        self,
        source: str | Path,
        name: str,
        *,
        defines: Mapping[str, object] | None = None,
        options: str | Sequence[str] = (),
    ) -> Kernel:
        """The kernel `name` of a source text, or of a file if `source` is a Path."""
        self._check_open()
        key = (load_source(source, defines, options), name)
        if key not in self._kernels:
            self._kernels[key] = Kernel(*key, self.hardware, self._dispatcher.loans, self.start)
        return self._kernels[key]

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """An uninitialised NumPy array that moves to and from the first GPU at the bus's full speed."""
        self._check_open()
        gpu = next((device for device in self.hardware if device.info.kind == "gpu"), None)
        template = np.broadcast_to(np.empty((), dtype), shape)
        if template.dtype.hasobject:
            raise InputError("an array of Python objects cannot go to a device")
        if gpu is None or not 0 < template.nbytes <= gpu.largest_allocation:
            return aligned_empty(template.shape, template.dtype)
        return gpu.resources.pinned.allocate(template.nbytes).view(template.dtype).reshape(template.shape)

    @property
    def history(self) -> list[ChunkRecord]:
        """The latest chunks, in the order in which they ended."""
        return list(self._dispatcher.history.copy())

    def wait(self) -> None:
        """Wait for every task. Raises the first failure that no `result()` has raised."""
        self._dispatcher.drain()
        self._dispatcher.raise_unseen_failure()

    def close(self) -> None:
        """Wait for every task and release the devices."""
        try:
            self._dispatcher.drain()
        finally:
            self._release()
        self._dispatcher.raise_unseen_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._release()

    def check(self, request: Request) -> None:
        """The first of the three steps of a call, which a job takes for all its kernels at once."""
        self._check_open()
        admission.check(request, self.hardware, self._dispatcher.loans)

    def prepare(self, requests: Sequence[Request]) -> None:
        admission.prepare(requests, self.hardware, self._follows_class)

    def submit(self, requests: Sequence[Request]) -> list[Task]:
        if self._reproducible:
            self._dispatcher.drain()
        return self._dispatcher.submit(requests)

    def start(self, request: Request) -> Task:
        self.check(request)
        # Only the seed selectors are known to place alike whenever the machine is idle.
        task = self._dispatcher.run_here(request) if self._follows_class and not self._reproducible else None
        if task is None:
            self.prepare([request])
            admission.require_device(request, self.hardware)
            (task,) = self.submit([request])
        self._dispatcher.repeats.call_returns(request)
        return task

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("this Runtime is closed")

    def _release(self) -> None:
        """Work that has not started by now never will."""
        self._closed = True
        self._dispatcher.cancel()
        self._dispatcher.close()
        for device in self.hardware:
            device.close()


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array that a CPU device can use in place, whatever the kernel loads."""
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + _PAGE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _PAGE)
