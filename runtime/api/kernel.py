"""A kernel that can be called like PyOpenCL's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral

import numpy as np

from runtime.access.grid import Grid
from runtime.access.source import Source
from runtime.api.arguments import check_arguments
from runtime.api.geometry import Sizes, make_grid
from runtime.api.loans import Loans
from runtime.api.signature import read_kernel
from runtime.api.storages import Storages, gather_storages
from runtime.api.task import Task
from runtime.devices.device import Device
from runtime.errors import InputError
from runtime.plan.launch import Extent, Launch, LocalMemory
from runtime.plan.layout import Binding, Layout
from runtime.plan.memory import window

Scalars = tuple[tuple[int, bytes], ...]  # by parameter
ByteCounts = tuple[tuple[int, int], ...]


@dataclass
class Request:
    """A launch, and where it may go."""

    launch: Launch
    partition: int | None
    pin: str | None
    refused: dict[str, str]  # by device id, the reason


class Kernel:
    def __init__(
        self, source: Source, name: str, devices: Sequence[Device], loans: Loans, submit: Callable[[Request], Task]
    ) -> None:
        self.name = name
        self._source, self._loans, self._submit = source, loans, submit
        self.summary, self._refused = read_kernel(source, name, devices)
        self._largest_group = min(device.largest_group for device in devices)
        # Only the arguments that reach an index shape a launch: a new seed or scale needs no new plan.
        self._shaping = self.summary.shaping_params()
        self._layout = lru_cache(maxsize=64)(self._lay_out)  # for arrays of the same sizes
        self._placed = lru_cache(maxsize=64)(self._place)  # for the very same arrays

    def __call__(
        self,
        global_size: Sizes,
        local_size: Sizes | None,
        *args: object,
        global_offset: Sizes | None = None,
        partition: int | None = None,
        device: str | None = None,
    ) -> Task:
        """Start the kernel once the earlier tasks that share its arrays are done."""
        try:
            return self._submit(self.request(global_size, local_size, args, global_offset, partition, device))
        except InputError as error:
            raise InputError(f"kernel {self.name}: {error}") from None

    def request(
        self,
        size: Sizes,
        local: Sizes | None,
        given: Sequence[object] | Mapping[str, object],
        offset: Sizes | None,
        partition: int | None,
        device: str | None,
        reference: bool = False,
    ) -> Request:
        """A `reference` launch relies on none of the analysis: whole buffers, the untouched source."""
        if partition is not None and not (isinstance(partition, Integral) and 0 <= partition <= 10):
            raise InputError(f"partition {partition!r} must be an integer from 0 to 10")
        summary = self.summary
        grid = make_grid(summary, size, local, offset, self._largest_group)
        args = check_arguments(summary, given)
        if not summary.understood:
            # Such a kernel is taken to write every buffer. Let that not bar a read-only `const` one.
            args = tuple(
                arg.copy() if param.const and isinstance(arg, np.ndarray) and not self._loans.writeable(arg) else arg
                for param, arg in zip(summary.params, args, strict=True)
            )
        extents, local_bytes, images = [], [], {}
        for index, arg in enumerate(args):
            if isinstance(arg, np.ndarray):
                extents.append(Extent(index, arg.ctypes.data, arg.nbytes))
                if summary.params[index].kind == "image":
                    images[index] = window(extents[-1].address, arg.nbytes, arg).view(arg.dtype).reshape(arg.shape)
            elif isinstance(arg, LocalMemory):
                local_bytes.append((index, arg.size))
        scalars = tuple([(index, arg) for index in self._shaping if isinstance(arg := args[index], bytes)])
        layout, (_, addresses, alignments) = self._placed(grid, scalars, tuple(extents), tuple(local_bytes), reference)
        launch = Launch(self._source, layout, args, tuple(extents), addresses, alignments, images, reference)
        return Request(launch, partition, device and str(device).lower(), dict(self._refused))

    def _place(
        self, grid: Grid, scalars: Scalars, extents: tuple[Extent, ...], local_bytes: ByteCounts, reference: bool
    ) -> tuple[Layout, Storages]:
        storages = gather_storages(self.summary, extents)
        sizes = local_bytes + tuple((extent.param, extent.nbytes) for extent in extents)
        return self._layout(grid, scalars, sizes, storages.bindings, reference), storages

    def _lay_out(
        self, grid: Grid, scalars: Scalars, sizes: ByteCounts, bindings: tuple[Binding, ...], reference: bool
    ) -> Layout:
        summary = self.summary.opaque("it is the reference") if reference else self.summary
        null_pointers = dict.fromkeys(range(len(summary.params)), 0)
        return Layout(summary, grid, dict(scalars), null_pointers | dict(sizes), bindings)
