"""Finds the machine's devices: each physical one once, under the best driver that works."""

import ctypes
import os
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyopencl as cl
from msgspec import Struct

from runtime import cache
from runtime.devices.loading import loader, platforms
from runtime.devices.programs import BuildError, Programs, identity
from runtime.devices.signals import keeping_handlers
from schedulers.contract import Kind

_PROBE = "__kernel void tandem_probe(__global int *p) { p[1] = p[0] + (int)sqrt(4.0f * p[0] * p[0] + 1); }"
_PCI_BUS_INFO, _UUID = 0x410F, 0x106A  # of cl_khr_pci_bus_info and cl_khr_device_uuid


class Verdict(Struct, frozen=True):
    problem: str = ""
    in_place: bool = False  # kernels work on host memory itself, at any address


@dataclass(frozen=True)
class Found:
    """One device as one driver lists it."""

    handle: cl.Device
    kind: Kind
    in_place: bool = False
    left_out: str = ""  # why it is not used

    @property
    def driver(self) -> str:
        return f"{self.handle.platform.name} {self.handle.driver_version}"


@keeping_handlers()
def discover(divided: bool = False, thorough: bool = False, retest: bool = False) -> list[Found]:
    """Drivers that lose to a better one are tested only if `thorough`. `divided` expects sub-devices."""
    found = []
    wanted = os.environ.get("TANDEM_CPU_DRIVER", "").lower()
    for place, handles in _by_hardware().items():
        kind: Kind = "cpu" if place == "cpu" else "gpu"
        chosen: Found | None = None
        handles.sort(key=lambda handle: _merit(handle, divided), reverse=True)
        for handle in handles:
            if kind == "cpu" and wanted not in f"{handle.platform.name} {handle.platform.version}".lower():
                found.append(Found(handle, kind, left_out=f"TANDEM_CPU_DRIVER asks for {wanted}"))
                continue
            # With no other driver left, a remembered failure is worth a second look.
            last_hope = not chosen and handle is handles[-1]
            verdict = _verdict(handle, retest, last_hope) if thorough or not chosen else Verdict()
            reason = verdict.problem or (f"the same hardware is used through {chosen.driver}" if chosen else "")
            found.append(Found(handle, kind, verdict.in_place, reason))
            chosen = chosen or (None if reason else found[-1])
    return found


def _by_hardware() -> dict[object, list[cl.Device]]:
    hardware: dict[object, list[cl.Device]] = {}
    for platform in platforms():
        namesakes: Counter[str] = Counter()
        try:
            handles = platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
        for handle in handles:
            namesakes[handle.name] += 1
            if handle.type & cl.device_type.CPU:
                hardware.setdefault("cpu", []).append(handle)
            elif handle.type & cl.device_type.GPU:
                hardware.setdefault(_address(handle) or (handle.name, namesakes[handle.name]), []).append(handle)
    return hardware


def _address(handle: cl.Device) -> bytes:
    """Tells like GPUs apart. pyopencl has no accessor for either query."""
    query = loader().clGetDeviceInfo
    answer = ctypes.create_string_buffer(16)
    for key in (_PCI_BUS_INFO, _UUID):
        if query(ctypes.c_void_p(handle.int_ptr), key, ctypes.c_size_t(len(answer)), answer, None) == 0:
            return answer.raw
    return b""


def _merit(handle: cl.Device, divided: bool) -> tuple[object, ...]:
    portable = handle.platform.name.startswith(("Portable", "Clover", "rusticl"))
    version = [int(number) for number in re.findall(r"\d+", handle.driver_version)[:2]]
    # PoCL's one-thread device runs kernels inside the enqueue call. A vendor's compiler makes
    # faster code, but Intel's sub-devices get in each other's way.
    serial = handle.name.startswith(("basic", "cpu-minimal"))
    return not serial, portable == (divided and bool(handle.type & cl.device_type.CPU)), version


def _verdict(handle: cl.Device, retest: bool, last_hope: bool) -> Verdict:
    key = identity(handle)
    verdict = None if retest else cache.load("devices", key, Verdict)
    if verdict is None or (verdict.problem and last_hope):
        verdict = _test(handle)
        cache.store("devices", key, verdict)
    return verdict


def _test(handle: cl.Device) -> Verdict:
    data = np.full(1 << 16, 5, np.int32)[1:]  # aligned no better than a user's array need be
    try:
        context = cl.Context([handle])
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=data)
        queue = Programs(context, handle).run_once(_PROBE, (), buffer)
        in_place = bool(handle.type & cl.device_type.CPU) and bool(data[1] == 15)
        result = np.empty(2, np.int32)
        cl.enqueue_copy(queue, result, buffer)
    except BuildError as error:
        return Verdict(f"it cannot build a kernel: {str(error).splitlines()[0]}")
    except cl.Error as error:
        return Verdict(f"it cannot run a kernel: {error}")
    return Verdict("" if result[1] == 15 else "a test kernel gave a wrong result", in_place)
