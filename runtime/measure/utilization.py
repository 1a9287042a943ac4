"""What a launch does, and that as a share of what its device could do."""

from typing import NamedTuple

from msgspec import Struct


class Peaks(Struct, frozen=True):
    flops_per_s: float
    double_flops_per_s: float | None
    bytes_per_s: float


class Rates(Struct, frozen=True):
    """Over the kernel's own time. A share is of the device's peak."""

    flops_per_s: float | None
    flop_share: float | None
    flops_estimated: bool
    bytes_per_s: float
    byte_share: float


class Effort(NamedTuple):
    """Of one work-item, on average."""

    flops: float | None
    estimated: bool
    doubles: bool
    nbytes: float  # of the distinct bytes that the launch reads, and those that it writes

    def rates(self, items: int, kernel_s: float, peaks: Peaks) -> Rates:
        flops = None if self.flops is None else self.flops * items / kernel_s
        most = peaks.double_flops_per_s if self.doubles else peaks.flops_per_s
        nbytes = self.nbytes * items / kernel_s
        share = flops / most if flops is not None and most else None
        return Rates(flops, share, self.estimated and flops is not None, nbytes, nbytes / peaks.bytes_per_s)
