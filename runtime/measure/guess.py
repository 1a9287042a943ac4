"""What things cost before anything has been timed. Only the order of magnitude matters."""

from typing import NamedTuple

from runtime.plan.stages import DIRECT_BYTES


class Size(NamedTuple):
    """Of a launch; or of a copy, with its bytes as the items."""

    items: float
    operations: int = 1  # of one work-item
    group: int = 1  # work-items that share a compute unit


class Hardware(NamedTuple):
    key: str  # the device, its driver and its share of the cores
    units: int
    is_gpu: bool  # a stand-in is not
    in_place: bool

    @property
    def command_s(self) -> float:
        """Waking a CPU driver's threads takes longer than starting a GPU."""
        return 10e-6 if self.is_gpu else 15e-6 + 4e-6 * self.units

    def kernel_s(self, size: Size) -> float:
        """Too few work-items take as long as just enough to fill the device."""
        operation_s, filling = (6e-12, 512) if self.is_gpu else (0.2e-9, size.group)
        return self.command_s / 3 + max(size.items / self.units, filling) * (size.operations + 2) * operation_s

    def pinned_copy_s(self, size: Size) -> float:
        return 8e-6 + size.items / 40e9 if self.is_gpu else self.pageable_copy_s(size)

    def pageable_copy_s(self, size: Size) -> float:
        direct = min(size.items, DIRECT_BYTES)
        return 10e-6 + direct / 8e9 + (size.items - direct) / 22e9
