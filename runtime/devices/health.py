"""Tells a device's failure from a launch's own, and remembers it."""

import pyopencl as cl

from runtime.devices.launching import Refused
from runtime.devices.programs import BuildError
from runtime.plan.stages import TooLarge

DEVICE_ERRORS = (cl.Error, BuildError, TooLarge, Refused, MemoryError)

_CODES = cl.status_code
# A device that has failed answers with all sorts of codes, so it is the harmless ones that are listed.
_OF_THE_LAUNCH = {
    _CODES.IMAGE_FORMAT_NOT_SUPPORTED, _CODES.INVALID_IMAGE_FORMAT_DESCRIPTOR, _CODES.INVALID_IMAGE_SIZE,
    _CODES.INVALID_SAMPLER, _CODES.INVALID_ARG_SIZE, _CODES.INVALID_ARG_VALUE, _CODES.INVALID_KERNEL_ARGS,
    _CODES.INVALID_WORK_GROUP_SIZE, _CODES.INVALID_WORK_ITEM_SIZE, _CODES.INVALID_GLOBAL_OFFSET,
    _CODES.INVALID_GLOBAL_WORK_SIZE, _CODES.INVALID_BUFFER_SIZE,
}  # fmt: skip


class Health:
    """Of one piece of hardware. Once it is retired, it gets only the launches that nothing else can run."""

    def __init__(self, id: str) -> None:
        self.id, self.retired = id, ""  # why, if it is

    def note(self, error: BaseException) -> None:
        harmless = isinstance(error, cl.LogicError | cl.RuntimeError) and _code(error) in _OF_THE_LAUNCH
        if isinstance(error, cl.Error | MemoryError) and not (harmless or self.retired):
            import logging

            self.retired = str(error) or type(error).__name__
            logging.getLogger("tandem").warning("%s failed and is retired: %s", self.id, self.retired)


def _code(error: cl.Error) -> object:
    """One of PyOpenCL's own making has only a text."""
    return None if not error.args or isinstance(error.args[0], str) else error.code
