"""The baseline: competent plain PyOpenCL.

Programs are built, buffers allocated and scalars typed beforehand. A GPU gets only the arrays that
are read, keeps intermediates, and returns only the outputs. A CPU works in place with USE_HOST_PTR.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl

from benchmarks.workload import Run, Workload, median_seconds
from runtime import LocalMemory, Runtime
from runtime.check.scalars import pack
from runtime.devices.discovery import discover
from runtime.job.model import BufferName
from runtime.jobrun.bound_job import Arrays

cl: Any = pyopencl

_BUS_BYTES = 256 << 20


class Program(NamedTuple):
    run: Run
    floor: Callable[[], tuple[float, str]]  # the longer of its kernels alone and its bytes on the bus alone
    lock: Callable[[], object]  # page-locks its arrays as Tandem does, for as long as the result lives
    streaming: Callable[[str, int], Run]  # so many runs, of which each uploads only the one array


class Plain:
    def __init__(self, kind: str) -> None:
        """Uses the driver that Tandem would."""
        self.in_place = kind == "cpu"
        self.device = next(found.handle for found in discover() if found.kind == kind and not found.left_out)
        self.context = cl.Context([self.device])
        self.queue = cl.CommandQueue(self.context, self.device)
        self.program = cache(self._program)
        self._ends: list[tuple[Any, Any, Any]] = []

    def _program(self, path: Path) -> Any:
        return cl.Program(self.context, path.read_text()).build()

    def prepare(self, workload: Workload, arrays: Arrays, rt: Runtime) -> Program:
        """`rt` only supplies what a programmer would read off the kernels: types, and what is read.

        The arrays must be the baseline's own: those that Tandem has page-locked are locked for everyone.
        """
        queue = self.queue
        flags = cl.mem_flags.READ_WRITE
        buffers = {
            name: cl.Buffer(self.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=array)
            if self.in_place
            else cl.Buffer(self.context, flags, array.nbytes)
            for name, array in arrays.items()
        }
        launches, kernels = [], {}
        inputs: dict[str, bool] = {}
        for step in workload.steps:
            # A kernel object for each set of arguments, so that none is set while the clock runs.
            if (key := (step.source, step.name, repr(step.args))) not in kernels:
                summary = rt.kernel(step.source, step.name).summary
                kernel = kernels[key] = cl.Kernel(self.program(step.source), step.name)
                for index, (arg, param) in enumerate(zip(step.args, summary.params, strict=True)):
                    if isinstance(arg, BufferName):
                        kernel.set_arg(index, buffers[arg.name])
                        read = any(access.param == index and access.kind != "write" for access in summary.accesses)
                        inputs.setdefault(arg.name, read)
                    else:
                        local = isinstance(arg, LocalMemory) and cl.LocalMemory(arg.size)
                        kernel.set_arg(index, local or pack(param.type, arg))
            launches.append((kernels[key], step.size, step.local))
        uploads = [] if self.in_place else [name for name, read in inputs.items() if read]
        outputs = [] if self.in_place else workload.outputs

        def run(uploads: list[str] = uploads, outputs: list[str] = outputs) -> object:
            events = [cl.enqueue_copy(queue, buffers[name], arrays[name], is_blocking=False) for name in uploads]
            for launch in launches:
                cl.enqueue_nd_range_kernel(queue, *launch)
            events += [cl.enqueue_copy(queue, arrays[name], buffers[name], is_blocking=False) for name in outputs]
            queue.finish()
            return buffers

        def floor() -> tuple[float, str]:
            bus = self.bus(*(sum(arrays[name].nbytes for name in names) for names in (uploads, outputs)))
            seconds = median_seconds({"kernel": lambda: run([], []), "bus": bus}, rounds=1)
            return max((each, label) for label, each in seconds.items())

        def lock() -> object:
            named = {*uploads, *outputs}
            return [cl.Buffer(self.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=arrays[name]) for name in named]

        def streaming(name: str, count: int) -> Run:
            run()
            return lambda: [run([] if self.in_place else [name]) for _ in range(count)]

        return Program(run, floor, lock, streaming)

    def bus(self, bytes_in: int, bytes_out: int) -> Run:
        """The least that moving these bytes takes: pinned memory, both directions at once, no kernel."""
        flags = cl.mem_flags.READ_WRITE
        if not self._ends:
            for _ in range(2):
                queue = cl.CommandQueue(self.context, self.device)
                pinned = cl.Buffer(self.context, flags | cl.mem_flags.ALLOC_HOST_PTR, _BUS_BYTES)
                access = cl.map_flags.READ | cl.map_flags.WRITE
                host = cl.enqueue_map_buffer(queue, pinned, access, 0, _BUS_BYTES, np.uint8)[0]
                host.fill(1)
                self._ends.append((queue, cl.Buffer(self.context, flags, _BUS_BYTES), host))
        copies = []
        for (queue, buffer, host), nbytes, step in zip(self._ends, (bytes_in, bytes_out), (1, -1), strict=True):
            copies += [(queue, *(buffer, host[: nbytes - done])[::step]) for done in range(0, nbytes, _BUS_BYTES)]

        def run() -> None:
            events = [cl.enqueue_copy(*copy, is_blocking=False) for copy in copies]
            for queue, _, _ in copies:
                queue.flush()
            cl.wait_for_events(events)

        return run
