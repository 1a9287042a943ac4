"""Runs whole launches again and again on one device, each time from the same contents, and times the kernel alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from runtime.devices.arguments import kernel_arguments, make_image
from runtime.devices.device import Device
from runtime.devices.memory import wrap_host_memory
from runtime.devices.timing import busy_s
from runtime.plan.calls import Setting, plan_call
from runtime.plan.layout import Layout
from runtime.plan.memory import address_of, aligned_zeros

_READ_WRITE = cl.mem_flags.READ_WRITE
_COMPARE = """
__kernel void compare(__global const uchar *a, __global const uchar *b, __global int *differs, ulong length) {
    ulong i = get_global_id(0), at = 16 * i;
    if (at + 16 <= length) {
        if (any(((__global const uint4 *)a)[i] != ((__global const uint4 *)b)[i])) *differs = 1;
    } else for (; at < length; at++) {
        if (a[at] != b[at]) *differs = 1;
    }
}"""


class KernelTimer:
    """It works on copies of the launches' arrays, which must not change while it lives."""

    def __init__(self, device: Device) -> None:
        self._device, self._resources = device, device.resources
        self._queue = self._resources.queues[0].pair[True]
        self._buffers: dict[int, cl.Buffer] = {}  # all by the array's address
        self._pristine: dict[int, cl.Buffer] = {}
        self._expected: dict[int, cl.Buffer] = {}
        self._homes: list[NDArray[Any]] = []

    def load(self, layout: Layout, args: Sequence[Any], setting: Setting) -> Callable[[], float]:
        """Builds the launch. The result runs it, after putting back what it both reads and writes."""
        call, context = (
            plan_call(layout, layout.grid.whole, None, setting, self._device.traits),
            self._resources.context,
        )
        kernel = self._resources.programs.kernel(call.text, layout.source.options, layout.summary.name)
        claims, memory, restored = layout.claims(layout.grid.whole), dict[int, Any](), []
        for storage, _, param in layout.storages:
            address = address_of(array := np.asarray(args[param]))
            if address not in self._buffers:
                self._buffers[address] = self._copy_of(array)
            if claims[storage].written and address not in self._pristine:
                self._pristine[address] = self._copy_of(array)
            if claims[storage].written and claims[storage].needed:
                restored.append(address)
            memory[storage] = self._buffers[address]
        for param in layout.images:
            memory[len(memory)] = make_image(context, layout.summary.params[param], args[param])
        values = call.leading + kernel_arguments(context, layout, args, memory)

        def run() -> float:
            self._restore(restored)
            kernel.set_arguments(values)
            events = [cl.enqueue_nd_range_kernel(self._queue, kernel.handle, *each) for each in call.ranges]
            cl.wait_for_events(events)
            return max(busy_s(events), 1e-9)

        return run

    def reset(self) -> None:
        """Put back all that any launch has written."""
        self._restore(list(self._pristine))

    def expect(self) -> None:
        """What the buffers hold now is what later launches should leave in them."""
        for address in self._pristine:
            self._expected[address] = cl.Buffer(self._resources.context, _READ_WRITE, self._buffers[address].size)
            cl.enqueue_copy(self._queue, self._expected[address], self._buffers[address])

    def difference(self, array: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """The array's copy and what is expected of it, unless every bit matches, which the device checks itself."""
        if not array.nbytes or (address := array.ctypes.data) not in self._pristine:
            return None
        pair, differs = (
            (self._buffers[address], self._expected.get(address, self._pristine[address])),
            np.zeros(1, "i4"),
        )
        flag = cl.Buffer(self._resources.context, _READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=differs)
        kernel = self._resources.programs.kernel(_COMPARE, (), "compare").handle
        kernel.set_args(*pair, flag, np.uint64(array.nbytes))
        group = min(256, self._device.traits.largest_group)
        cl.enqueue_nd_range_kernel(self._queue, kernel, (-(-array.nbytes // (16 * group)) * group,), (group,))
        cl.enqueue_copy(self._queue, differs, flag)
        if not differs[0]:
            return None
        got, wanted = np.empty_like(array), np.empty_like(array)
        for host, buffer in zip((got, wanted), pair, strict=True):
            cl.enqueue_copy(self._queue, host, buffer)
        return got, wanted

    def _restore(self, addresses: list[int]) -> None:
        for address in addresses:
            cl.enqueue_copy(self._queue, self._buffers[address], self._pristine[address])

    def _copy_of(self, array: NDArray[Any]) -> cl.Buffer:
        context = self._resources.context
        if not array.nbytes:
            return cl.Buffer(context, _READ_WRITE, 1)
        if not self._device.in_place:
            return cl.Buffer(context, _READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
        self._homes.append(home := aligned_zeros(array.shape, array.dtype))
        home[...] = array
        return wrap_host_memory(context, home.ctypes.data, home.nbytes)
