"""The baseline: competent plain PyOpenCL.

Programs are built, buffers allocated and scalars typed beforehand. A GPU gets only the arrays that
are read, keeps intermediates, and returns only the outputs. A CPU works in place with USE_HOST_PTR.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl

from benchmarks.workload import Run, Workload
from runtime import LocalMemory, Runtime
from runtime.api.scalars import pack
from runtime.devices.discovery import discover
from runtime.job.model import BufferName

cl: Any = pyopencl


class Plain:
    def __init__(self, kind: str) -> None:
        """Uses the driver that Tandem would."""
        self.in_place = kind == "cpu"
        self.device = next(found.handle for found in discover() if found.kind == kind and not found.left_out)
        self.context = cl.Context([self.device])
        self.queue = cl.CommandQueue(self.context, self.device)
        self.program = cache(self._program)

    def _program(self, path: Path) -> Any:
        return cl.Program(self.context, path.read_text()).build()

    def prepare(self, workload: Workload, rt: Runtime) -> Run:
        """`rt` only supplies what a programmer would read off the kernels: types, and what is read."""
        arrays, queue = workload.arrays, self.queue
        flags = cl.mem_flags.READ_WRITE
        buffers = {
            name: cl.Buffer(self.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=array)
            if self.in_place
            else cl.Buffer(self.context, flags, array.nbytes)
            for name, array in arrays.items()
        }
        launches = []
        inputs: dict[str, bool] = {}
        for step in workload.job.steps:
            summary = rt.kernel(step.source, step.name).summary
            kernel = cl.Kernel(self.program(step.source), step.name)
            for index, (arg, param) in enumerate(zip(step.args, summary.params, strict=True)):
                if isinstance(arg, BufferName):
                    kernel.set_arg(index, buffers[arg.name])
                    read = any(access.param == index and access.kind != "write" for access in summary.accesses)
                    inputs.setdefault(arg.name, read)
                else:
                    kernel.set_arg(
                        index, cl.LocalMemory(arg.size) if isinstance(arg, LocalMemory) else pack(param.type, arg)
                    )
            launches.append((kernel, step.size, step.local))
        uploads = [] if self.in_place else [name for name, read in inputs.items() if read]
        outputs = [] if self.in_place else list(workload.job.outputs or ())

        def run() -> object:
            events = [cl.enqueue_copy(queue, buffers[name], arrays[name], is_blocking=False) for name in uploads]
            for launch in launches:
                cl.enqueue_nd_range_kernel(queue, *launch)
            events += [cl.enqueue_copy(queue, arrays[name], buffers[name], is_blocking=False) for name in outputs]
            queue.finish()
            return buffers

        return run

    def bus(self, bytes_in: int, bytes_out: int) -> Run:
        """The least that moving these bytes takes: pinned memory, both directions at once, no kernel."""
        copies = []
        for nbytes, upload in ((bytes_in, True), (bytes_out, False)):
            queue = cl.CommandQueue(self.context, self.device)
            pinned = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            host = cl.enqueue_map_buffer(queue, pinned, cl.map_flags.READ | cl.map_flags.WRITE, 0, nbytes, np.uint8)[0]
            host.fill(1)
            ends = (cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes), host)
            copies.append((queue, *(ends if upload else ends[::-1])))

        def run() -> None:
            events = [cl.enqueue_copy(*copy, is_blocking=False) for copy in copies]
            for queue, _, _ in copies:
                queue.flush()
            cl.wait_for_events(events)

        return run
