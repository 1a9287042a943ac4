"""A brief, whole launch on NumPy arrays that is over before the call returns, so that nothing need be kept track of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from runtime.devices.device import Device
from runtime.devices.launching import enqueue_kernel, set_arguments
from runtime.devices.stream import Step, Tokens
from runtime.plan.memory import owner_of
from runtime.plan.moves import allocation
from runtime.plan.validity import Ranges, length

BOUNCED_BYTES = 16 << 20  # of a launch; for more, the staging's threads are faster


class _Operand(NamedTuple):
    param: int
    place: int  # among the kernel object's arguments
    nbytes: int
    dtype: np.dtype[Any]
    align: int
    needed: Ranges
    written: Ranges
    may_write: bool
    offset: int  # in the bounce buffer


class Immediate:
    """It serves any arrays of the sizes and types that its step had. No other launch may be under way."""

    def __init__(self, device: Device, step: Step, args: Sequence[Any]) -> None:
        """Each of the step's storages must be one NumPy argument."""
        self.device, self._resources, self.kernel = device, device.resources, step.slot.kernel
        self._ranges, self._setting, self._scalars = step.ranges, step.setting, step.scalars
        summary, leading = step.layout.summary, len(step.values) - len(args)
        self._values = list(step.values)
        self._operands: list[_Operand] = []
        self._nbytes = 0
        for (_, nbytes, param), (_, claim) in zip(step.layout.storages, step.claims, strict=True):
            rest = (summary.params[param].align, *claim, summary.writes(param), self._nbytes)
            self._operands.append(_Operand(param, leading + param, nbytes, args[param].dtype, *rest))
            self._values[leading + param], self._nbytes = None, self._nbytes + allocation(nbytes)
        self._clashes = [
            (one.param, other.param)
            for one in self._operands
            for other in self._operands
            if one.param < other.param and (one.may_write or other.may_write)
        ]
        self._set: list[Any] = []  # on the kernel object
        copied = () if device.in_place else self._operands
        self.bytes_in, self.bytes_out = (sum(length(getattr(o, way)) for o in copied) for way in ("needed", "written"))
        self.torn = False  # host memory may be half written

    def run(self, tokens: Tokens, args: Sequence[Any], again: bool) -> bool:
        """False, with nothing done, if the arrays do not suit. `again` if the kernel object has not been used since."""
        for param, _, nbytes, dtype, _, _, _, may_write, _ in self._operands:
            array = args[param]
            if type(array) is not np.ndarray or array.nbytes != nbytes or array.dtype != dtype:
                return False
            if not (flags := array.flags).c_contiguous or (may_write and not flags.writeable):
                return False
        for one, other in self._clashes:
            if np.may_share_memory(args[one], args[other]):
                return False
        values = self._values.copy()
        for place, index in self._scalars:
            values[place] = tokens[index]
        if not again:
            self._set = []
        return self._in_place(values, args) if self.device.in_place else self._copied(values, args)

    def _in_place(self, values: list[Any], args: Sequence[Any]) -> bool:
        for each in self._operands:
            if (address := args[each.param].ctypes.data) % each.align:
                return False
            values[each.place] = self._resources.wrap(address, each.nbytes)
        try:
            self._launch(values)
        finally:
            self._resources.untimed[0].finish()
        self.torn = False
        return True

    def _copied(self, values: list[Any], args: Sequence[Any]) -> bool:
        """Ordinary memory goes through a page-locked buffer, which is quicker than the driver's own way."""
        resources, pinned, queue = self._resources, self._resources.pinned, self._resources.untimed[0]
        sides = []
        for each in self._operands:
            if not pinned.holds(owner := owner_of(array := args[each.param])):
                pinned.lock_if_it_recurs(owner, each.nbytes)
            own = array.ravel().view(np.uint8)
            if pinned.holds(owner):
                sides.append((each, own, own))
            elif self._nbytes > BOUNCED_BYTES:
                return False
            else:
                sides.append((each, own, pinned.bounce(self._nbytes)[each.offset : each.offset + each.nbytes]))
        if not resources.buffers.has_room(self._nbytes):
            return False
        events, taken = [], []  # an event's destructor waits for it
        try:
            for each, own, locked in sides:
                values[each.place] = buffer = resources.buffers.take(each.nbytes)
                taken.append(buffer)
                for start, stop in each.needed:
                    if locked is not own:
                        locked[start:stop] = own[start:stop]
                    events.append(
                        cl.enqueue_copy(queue, buffer, locked[start:stop], dst_offset=start, is_blocking=False)
                    )
            self._launch(values)
            for each, own, locked in sides:
                for start, stop in each.written:
                    if locked is own and not self.torn:
                        if each.needed:
                            queue.finish()  # it replaces an input, which a failed kernel would need again
                        self.torn = bool(each.needed)
                    part, buffer = locked[start:stop], values[each.place]
                    events.append(cl.enqueue_copy(queue, part, buffer, src_offset=start, is_blocking=False))
        finally:
            try:
                queue.finish()
            finally:
                for buffer in reversed(taken):
                    resources.buffers.give(buffer)
        for each, own, locked in sides:
            for start, stop in each.written if locked is not own else ():
                own[start:stop] = locked[start:stop]
        self.torn = False
        return True

    def _launch(self, values: list[Any]) -> None:
        set_arguments(self.kernel, values, self._set)
        self._set = values
        for each in self._ranges:
            enqueue_kernel(self._resources.untimed[0], self.kernel, each, self._setting)
            self.torn = self.device.in_place
