"""One device of a run: its limits and, from first use, its context."""

import contextlib
import copy
import itertools
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

import pyopencl as cl

import schedulers
from runtime import cache
from runtime.access.source import Source
from runtime.access.summary import Summary
from runtime.devices.crew import Crew, Job
from runtime.devices.discovery import Found
from runtime.devices.health import Health
from runtime.devices.memory import BufferPool, wrap_host_memory
from runtime.devices.pinning import PinnedMemory, locks_pages
from runtime.devices.programs import Programs, added_options, identity
from runtime.devices.signatures import read_signature
from runtime.devices.transfers import Receiver, Sender, Staging
from runtime.measure.guess import Hardware
from runtime.plan.calls import Traits
from runtime.plan.launch import Launch
from runtime.plan.moves import Limits

if TYPE_CHECKING:
    from runtime.devices.execute import Attempt
    from runtime.devices.residence import Datum

GPU_QUEUES = 4  # pieces under way at once: going up, computing, coming down


class Resources:
    """A context of the device's own, because a failed command may spoil its context."""

    def __init__(self, device: "Device", handle: cl.Device, gpus: int, queues: int, first: "Resources | None") -> None:
        """A lane shares the context of its device's `first`, since a GPU runs one context at a time."""
        self.id, self.health = device.id, device.health
        self.context: cl.Context = first.context if first else cl.Context([handle])
        # PoCL aborts if one program's kernel runs twice at once, with and without a global offset.
        # So a part of the CPU runs one kernel at a time, and builds programs unlike any other part's.
        on_cpu = bool(handle.type & cl.device_type.CPU)
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.queues = [cl.CommandQueue(self.context, handle, profiling) for _ in range(1 if on_cpu else queues)]
        self.untimed = [cl.CommandQueue(self.context, handle) for _ in self.queues]  # a launch costs half as much
        # Downloads that wait for a kernel go `back`, so that they hold up no fetch in `down`.
        self.up, self.down, self.back = (cl.CommandQueue(self.context, handle, profiling) for _ in range(3))
        self.landed: Job | None = None  # the lander's latest job
        self.failed: list[Attempt] = []  # whose claims have yet to be taken back; no later one is trusted
        self.landed_s = 0.0
        self._turns = itertools.count()
        self.programs = Programs(self.context, handle, (f"-DTANDEM_ON_{self.id.replace('.', '_')}",) if on_cpu else ())
        self.buffers = BufferPool(self.context, device.memory_bytes, handle.max_mem_alloc_size)
        self.kept: dict[Datum, None] = {}  # the arrays that it has copies of, longest unused first
        self.pinned: PinnedMemory = (
            first.pinned if first else PinnedMemory(self.context, self.down, locks_pages(handle))
        )
        self.staging = Staging(self.pinned, max(1, gpus))
        self.sender, self.receiver = Sender(self.staging), Receiver(self.staging)
        self.wrap = lru_cache(maxsize=64)(partial(wrap_host_memory, self.context))

    def next_lane(self) -> int:
        """The queues take turns."""
        return next(self._turns) % len(self.queues)

    @cached_property
    def _lander(self) -> Crew:
        """Waits for kernels and downloads, in order."""
        return Crew(1, f"{self.id}-down")

    def land(self, job: Callable[..., None], *args: object) -> Job:
        self.landed = self._lander.start(partial(job, *args))
        return self.landed

    def drain(self) -> None:
        if self.landed:
            self.landed.join()

    def quiesce(self) -> None:
        """After an error, wait until nothing touches the user's arrays or the buffers any more."""
        _finish(self.up, *self.queues, *self.untimed, self.back)
        self.sender.reset()
        self.finish_downloads()

    def finish_downloads(self) -> None:
        _finish(self.down)
        self.receiver.reset()


def _finish(*queues: cl.CommandQueue) -> None:
    for queue in queues:
        with contextlib.suppress(cl.Error):
            queue.finish()


class Device:
    def __init__(self, id: str, found: Found, memory_cap: int | None, gpus: int) -> None:
        """`gpus` counts the machine's, stand-ins included."""
        self._gpus, self._queues = gpus, GPU_QUEUES
        self._first: Device | None = None  # of the lanes that this is a later one of
        self._handle = handle = found.handle
        standin = found.kind == "gpu" and bool(handle.type & cl.device_type.CPU)
        name = handle.name.strip()
        self.id = id
        self.info = schedulers.Device(id, found.kind, f"stand-in GPU on {name}" if standin else name, standin)
        self.driver, self.in_place = found.driver, found.in_place
        self.units: int = handle.max_compute_units
        self.filling_items = 1024 * self.units  # fewer leave room for another kernel
        is_gpu, portable = bool(handle.type & cl.device_type.GPU), handle.platform.name.startswith("Portable")
        self.traits = Traits(handle.max_work_group_size, tuple(handle.max_work_item_sizes), is_gpu, not portable)
        self.compiles_late = portable and not is_gpu  # at a kernel's first launch, for some 80 ms
        self.model = f"{self.info.name}, {self.units} units, {handle.platform.name}"
        self.local_bytes: int = handle.local_mem_size
        self.has_images = bool(handle.image_support)
        self.has_doubles = "cl_khr_fp64" in handle.extensions
        self.takes_uneven_groups = _takes_uneven_groups(handle)
        self.added_options = added_options(handle)  # that its compiler takes from the environment
        self.largest_allocation: int = handle.max_mem_alloc_size
        self.own_memory_bytes: int = handle.global_mem_size * 7 // 8  # the driver needs some too
        capped = memory_cap is not None and found.kind == "gpu"
        self.memory_bytes = min(self.own_memory_bytes, memory_cap or 0) if capped else self.own_memory_bytes
        self.locks_pages = locks_pages(handle)
        key = cache.fingerprint(identity(handle), self.units, self.in_place)[:16]
        self.hardware = Hardware(key, self.units, is_gpu, self.in_place)
        self.health = Health(id)
        self.starting = threading.Lock()  # held by whoever starts a placement on it
        self._lock = threading.Lock()
        self._resources: Resources | None = None

    def lanes(self, count: int) -> "list[Device]":
        """Devices that share this one's hardware and memory. Each has its own queues, and runs one kernel at a time."""
        self._gpus, self._queues, self.memory_bytes = self._gpus * count, 1, self.memory_bytes // count
        lanes = [copy.copy(self) for _ in range(count - 1)]
        for number, lane in enumerate(lanes, 1):
            lane.id, lane._first, lane._lock = f"{self.id}.{number}", self, threading.Lock()
            lane.info, lane.starting = replace(self.info, id=lane.id), threading.Lock()
        return [self, *lanes]

    def matches(self, name: str) -> bool:
        return name in (self.id, self.info.hardware, self.info.kind)

    @property
    def resources(self) -> Resources:
        if self._resources is None:
            with self._lock:
                first = self._first.resources if self._first else None
                self._resources = self._resources or Resources(self, self._handle, self._gpus, self._queues, first)
        return self._resources

    @property
    def is_open(self) -> bool:
        return self._resources is not None

    def close(self) -> None:
        if self._resources:
            self._resources.drain()
            self._resources.pinned.unlock_all()
            self._resources = None

    def limits(self, launch: Launch) -> Limits:
        """With nothing kept."""
        aligned = enumerate(zip(launch.addresses, launch.alignments, strict=True)) if self.in_place else ()
        in_place = frozenset([storage for storage, (address, align) in aligned if address % align == 0])
        memory = self.own_memory_bytes if launch.reference else self.memory_bytes
        return Limits(memory, self.largest_allocation, in_place, GPU_QUEUES if self.info.kind == "gpu" else 1)

    def macros(self, names: Iterable[str], options: tuple[str, ...]) -> dict[str, str | None]:
        """How this device's compiler defines the names. None stands for an undefined one."""
        if not (names := sorted(names)):
            return {}
        key = (identity(self._handle), options, self.added_options)
        known = cache.load("macros", key, dict[str, str | None]) or {}
        if missing := [name for name in names if name not in known]:
            known |= self.resources.programs.macros(missing, options)
            cache.store("macros", key, known)
        return {name: known[name] for name in names}

    def signature(self, source: Source, name: str) -> Summary:
        return read_signature(self.resources.programs, self._handle, source.text, source.options, name)


def _takes_uneven_groups(handle: cl.Device) -> bool:
    if (version := handle.version.split()[1]) < "3":
        return version >= "2"
    return bool(handle.get_info(cl.device_info.NON_UNIFORM_WORK_GROUP_SUPPORT))
