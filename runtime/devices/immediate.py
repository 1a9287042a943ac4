"""A brief, whole launch on NumPy arrays that is over before the call returns, so that nothing need be kept track of."""

import contextlib
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from runtime.devices.device import Device
from runtime.devices.launching import enqueue_kernel, set_arguments
from runtime.devices.stream import Step, Tokens
from runtime.plan.memory import address_of, as_bytes, owner_of
from runtime.plan.moves import allocation
from runtime.plan.validity import Ranges, length

BOUNCED_BYTES = 16 << 20  # of a launch; for more, the staging's threads are faster
_MOST_BOUNCE = 32 << 20


class _Operand(NamedTuple):
    param: int
    place: int  # among the kernel object's arguments
    nbytes: int
    form: tuple[object, ...]  # its dtype and shape
    align: int
    needed: Ranges
    written: Ranges
    may_write: bool
    offset: int  # in the bounce buffer


class Immediate:
    """It serves any arrays of the shapes and types that its step had. No other launch may be under way."""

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
            self._operands.append(
                _Operand(param, leading + param, nbytes, (args[param].dtype, args[param].shape), *rest)
            )
            self._values[leading + param], self._nbytes = None, self._nbytes + allocation(nbytes)
        self._clashes = [
            (one.param, other.param)
            for one in self._operands
            for other in self._operands
            if one.param < other.param and (one.may_write or other.may_write)
        ]
        self._bounce = np.empty(0, np.uint8)
        self._set: list[Any] = []  # on the kernel object
        copied = () if device.in_place else self._operands
        self.bytes_in, self.bytes_out = (sum(length(getattr(o, way)) for o in copied) for way in ("needed", "written"))
        self.torn = False  # host memory may be half written

    def run(self, tokens: Tokens, args: Sequence[Any], again: bool) -> bool:
        """False, with nothing done, if the arrays do not suit. `again` if its own was the latest launch."""
        for param, _, _, form, _, _, _, may_write, _ in self._operands:
            array = args[param]
            if type(array) is not np.ndarray or (array.dtype, array.shape) != form:
                return False
            if not (flags := array.flags).c_contiguous or (may_write and not flags.writeable):
                return False
        for one, other in self._clashes:
            if np.may_share_memory(args[one], args[other]):
                return False
        if not again:
            self._set = []
            if not (self.device.in_place or self._find_buffers()):
                return False
        values = self._values.copy()
        for place, index in self._scalars:
            values[place] = tokens[index]
        return self._in_place(values, args) if self.device.in_place else self._copied(values, args)

    def _in_place(self, values: list[Any], args: Sequence[Any]) -> bool:
        for each in self._operands:
            if (address := address_of(args[each.param])) % each.align:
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
        queue, pinned = self._resources.untimed[0], self._resources.pinned
        bounced = [not pinned.holds(owner_of(args[each.param])) for each in self._operands]
        if True in bounced and not self._prepare_bounce(args, bounced):
            return False
        events, returning, replaces = [], [], False  # an event's destructor waits for it
        try:
            for each, bounce in zip(self._operands, bounced, strict=True):
                array, buffer = args[each.param], values[each.place]
                for start, stop in each.needed:
                    part = array if stop - start == each.nbytes and not bounce else as_bytes(array)[start:stop]
                    if bounce:
                        part, source = self._bounce[each.offset + start : each.offset + stop], part
                        part[:] = source
                    events.append(cl.enqueue_copy(queue, buffer, part, dst_offset=start, is_blocking=False))
                replaces |= bool(each.needed and each.written and not bounce)
            self._launch(values)
            if replaces:
                queue.finish()  # a failed kernel would need that input again
                self.torn = True
            for each, bounce in zip(self._operands, bounced, strict=True):
                for start, stop in each.written:
                    array, buffer = args[each.param], values[each.place]
                    part = array if stop - start == each.nbytes and not bounce else as_bytes(array)[start:stop]
                    if bounce:
                        returning.append((part, part := self._bounce[each.offset + start : each.offset + stop]))
                    events.append(cl.enqueue_copy(queue, part, buffer, src_offset=start, is_blocking=False))
        finally:
            queue.finish()
        for own, locked in returning:
            own[:] = locked
        self.torn = False
        return True

    def _prepare_bounce(self, args: Sequence[Any], bounced: list[bool]) -> bool:
        pinned, nbytes = self._resources.pinned, 0
        for each in compress(self._operands, bounced):
            pinned.lock_if_it_recurs(owner_of(args[each.param]), each.nbytes)
            nbytes += each.nbytes
        if nbytes > BOUNCED_BYTES or self._nbytes > _MOST_BOUNCE:
            return False
        self._bounce = self._resources.staging.bounce(self._nbytes)
        return True

    def _find_buffers(self) -> bool:
        """They go straight back to the pool, where they stay idle for as long as no other launch is made."""
        pool = self._resources.buffers
        if not pool.has_room(self._nbytes):
            return False
        with contextlib.ExitStack() as taken:
            for each in self._operands:
                self._values[each.place] = buffer = pool.take(each.nbytes)
                taken.callback(pool.give, buffer)
        return True

    def _launch(self, values: list[Any]) -> None:
        set_arguments(self.kernel, values, self._set)
        self._set = values
        for each in self._ranges:
            enqueue_kernel(self._resources.untimed[0], self.kernel, each, self._setting)
            self.torn = self.device.in_place
