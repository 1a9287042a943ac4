"""What ran where, and when."""

from msgspec import Struct
from msgspec.structs import replace


class Phase(Struct, frozen=True):
    """A chunk's writes, its kernel or its reads, from OpenCL's profiling events."""

    start_s: float
    end_s: float
    busy_s: float  # the commands' own time, without the gaps between them


class ChunkRecord(Struct, frozen=True):
    task: int
    kernel: str
    device: str
    offset: tuple[int, ...]  # in work-items
    size: tuple[int, ...]
    start_s: float  # these two enclose the phases and the host's own copying
    end_s: float
    bytes_in: int
    bytes_out: int
    phases: dict[str, Phase]  # "write", "kernel" and "read", where they took place

    def since(self, origin_s: float, first_task: int) -> "ChunkRecord":
        """With times counted from `origin_s` and tasks from `first_task`."""
        phases = {name: Phase(p.start_s - origin_s, p.end_s - origin_s, p.busy_s) for name, p in self.phases.items()}
        return replace(
            self,
            task=self.task - first_task,
            start_s=self.start_s - origin_s,
            end_s=self.end_s - origin_s,
            phases=phases,
        )
