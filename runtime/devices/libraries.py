"""Which OpenCL drivers a process has loaded, whoever asked for them. Only Linux tells."""

import re
from pathlib import Path

from runtime.files import ignoring_io_errors

_DRIVER = re.compile(r"^(\w+)-.*/(lib(?:pocl|intelocl|nvidia-opencl|amdocl|igdrcl|RusticlOpenCL|MesaOpenCL).*)", re.M)
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a process


def _read(pid: str, name: str) -> str:
    with ignoring_io_errors():
        return Path("/proc", pid, name).read_text(errors="replace")
    return ""


def loaded_drivers(pid: str = "self") -> set[tuple[str, str]]:
    """The addresses and the file names of their libraries."""
    return set(_DRIVER.findall(_read(pid, "maps")))


def shares_drivers_with_parent() -> bool:
    """Whether this process is a fork that has them at the very addresses at which its parent has."""
    if not (own := loaded_drivers()):
        return False
    _, parent, _, _, _, _, flags, *_ = _read("self", "stat").rpartition(")")[2].split()
    return bool(int(flags) & _FORKED_WITHOUT_EXEC and own & loaded_drivers(parent))
