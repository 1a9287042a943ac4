"""Enqueues a kernel whose local size the driver may refuse, as it does if the kernel needs too many registers."""

import math

import pyopencl as cl

from runtime.devices.health import Refused
from runtime.plan.calls import NdRange, Setting


def enqueue_kernel(
    queue: cl.CommandQueue, kernel: cl.Kernel, nd_range: NdRange, setting: Setting, waits: list[cl.Event] | None = None
) -> cl.Event:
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
