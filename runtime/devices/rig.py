"""Runs whole launches again and again on one device, each time from the same contents, and times the kernel alone."""

from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from runtime.devices.arguments import kernel_arguments
from runtime.devices.device import Device
from runtime.devices.memory import wrap_host_memory
from runtime.devices.timing import busy_s
from runtime.plan.calls import Setting, plan_call
from runtime.plan.launch import Launch
from runtime.plan.memory import aligned_zeros


class Rig:
    """It works on copies of the launches' arrays, which must not change while it lives."""

    def __init__(self, device: Device) -> None:
        self._device, self._resources = device, device.resources
        self._queue = self._resources.queues[0]
        self._buffers: dict[int, cl.Buffer] = {}  # all by the array's address
        self._pristine: dict[int, cl.Buffer] = {}
        self._homes: list[NDArray[Any]] = []
        self._restored: list[int] = []  # before each run

    def load(self, launch: Launch, setting: Setting) -> None:
        """Build the launch, and put back all that any has written."""
        layout, programs = launch.layout, self._resources.programs
        call = plan_call(launch, layout.grid.whole, None, setting, self._device.traits)
        self._kernel, self._ranges = programs.kernel(call.text, launch.source.options, layout.summary.name), call.ranges
        self._restore(list(self._pristine))
        claims, buffers, self._restored = layout.claims(layout.grid.whole), {}, []
        for storage, _, param in layout.storages:
            address, array = launch.addresses[storage], np.asarray(launch.args[param])
            if address not in self._buffers:
                self._buffers[address] = self._copy_of(array)
            if claims[storage].written and address not in self._pristine:
                self._pristine[address] = self._copy_of(array)
            if claims[storage].written and claims[storage].needed:
                self._restored.append(address)
            buffers[storage] = self._buffers[address]
        self._args = call.leading + kernel_arguments(self._resources.context, launch, buffers)

    def run(self) -> float:
        self._restore(self._restored)
        for index, arg in enumerate(self._args):
            self._kernel.set_arg(index, arg)
        events = [cl.enqueue_nd_range_kernel(self._queue, self._kernel, *each) for each in self._ranges]
        self._queue.finish()
        return max(busy_s(events), 1e-9)

    def contents(self, array: NDArray[Any]) -> NDArray[Any]:
        """What the latest run has left in its copy of the array."""
        if not array.nbytes or array.ctypes.data not in self._buffers:
            return array
        cl.enqueue_copy(self._queue, result := np.empty_like(array), self._buffers[array.ctypes.data])
        return result

    def _restore(self, addresses: list[int]) -> None:
        for address in addresses:
            cl.enqueue_copy(self._queue, self._buffers[address], self._pristine[address])

    def _copy_of(self, array: NDArray[Any]) -> cl.Buffer:
        context = self._resources.context
        if not array.nbytes:
            return cl.Buffer(context, cl.mem_flags.READ_WRITE, 1)
        if not self._device.in_place:
            return cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
        self._homes.append(home := aligned_zeros(array.shape, array.dtype))
        home[...] = array
        return wrap_host_memory(context, home.ctypes.data, home.nbytes)
