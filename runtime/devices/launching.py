"""Sets a kernel's arguments, and enqueues it."""

import math
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from runtime.devices.health import Refused
from runtime.plan.calls import NdRange, Setting


def set_arguments(kernel: Any, values: Sequence[Any], before: Sequence[Any] = ()) -> None:
    """Those that are not the very same objects as it had `before`, if that is known."""
    for index, value in enumerate(values):
        if not before or value is not before[index]:
            if type(value) is bytes:
                # What PyOpenCL's own calls use. `set_arg` tries every other type first, which takes 10 µs.
                kernel._set_arg_buf(index, value)
            else:
                kernel.set_arg(index, value)


def enqueue_kernel(
    queue: cl.CommandQueue, kernel: cl.Kernel, nd_range: NdRange, setting: Setting, waits: list[cl.Event] | None = None
) -> cl.Event:
    """A driver may refuse a local size, as it does if the kernel needs too many registers."""
    size, local, offset = nd_range
    try:
        return cl.enqueue_nd_range_kernel(queue, kernel, size, local, offset, waits)
    except cl.Error as error:
        if setting.local:
            return cl.enqueue_nd_range_kernel(queue, kernel, size, None, offset, waits)
        # NVIDIA reports this as a lack of resources, just like a failure.
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device)
        if local and math.prod(local) > most:
            raise Refused(f"it is sure to take only {most} work-items in a group of this kernel ({error})") from error
        raise
