"""Makes a device fail, from beneath the runtime: at PyOpenCL's calls on that device's context."""

import threading

import numpy as np
import pyopencl as cl

KINDS = ("hiccup", "full", "dead", "dies in a kernel", "dies in a download")


def error(code):
    return cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=getattr(cl.status_code, code), routine="fault"))


class Fault:
    """It strikes once the device has accepted `after` calls of the sort that the kind hits.

    A hiccup is one refused command. A full device refuses kernels and buffers, but can be read.
    """

    def __init__(self, patch, device, kind, after=0, code="OUT_OF_RESOURCES"):
        self.context, self.kind, self.left, self.code = device.resources.context, kind, after, code
        self.struck = self.dead = False
        self._lock = threading.Lock()
        self._wrap(patch, cl, "enqueue_nd_range_kernel", "kernel", lambda queue, *_: queue.context)
        self._wrap(patch, cl, "enqueue_copy", "copy", lambda queue, *_: queue.context)
        self._wrap(patch, cl, "enqueue_fill_buffer", "copy", lambda queue, *_: queue.context)
        self._wrap(patch, cl.Buffer, "__init__", "buffer", lambda _, context, *__: context)
        self._wrap(patch, cl.CommandQueue, "finish", "wait", lambda queue: queue.context)
        for event in (cl.Event, cl.NannyEvent):
            self._wrap(patch, event, "wait", "wait", lambda event: event.context)

    def _wrap(self, patch, owner, name, sort, context_of):
        real = getattr(owner, name)

        def call(*args, **options):
            if context_of(*args) != self.context:
                return real(*args, **options)
            if sort == "wait":
                real(*args)
                if self.dead:
                    raise error("EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST")
                return None
            download = sort == "copy" and isinstance(args[1], np.ndarray)
            if not self._strikes("download" if download else sort):
                return real(*args, **options)
            if self.kind == "dies in a kernel" and self._dies():
                real(*args, **options)  # twice over, so that trusting its work shows
                return real(*args, **options)
            if self.kind == "dies in a download" and self._dies():
                args[1][:4] = 0xAB
            self.dead |= self.kind == "dead"
            raise error(self.code)

        patch.setattr(owner, name, call)

    def _dies(self):
        first, self.dead = not self.dead, True
        return first

    def _strikes(self, sort):
        hit = {"full": ("kernel", "buffer"), "dies in a kernel": ("kernel",), "dies in a download": ("download",)}
        with self._lock:
            if self.dead or sort not in hit.get(self.kind, (sort,)):
                return self.dead
            self.left -= 1
            strikes = self.left == -1 or (self.left < 0 and self.kind != "hiccup")
            self.struck |= strikes
            return strikes
