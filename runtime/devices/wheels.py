"""Makes the CPU driver that pip installed visible to the OpenCL loader."""

import importlib.metadata
import os

from runtime.devices.libraries import loaded_drivers

INSTALL_HELP = """Install a driver:
  x86-64 Linux:      python -m pip install intel-opencl-rt intel-cmplr-lib-rt
  Debian or Ubuntu:  sudo apt-get install pocl-opencl-icd"""
TOO_LATE = (
    "Intel's CPU driver is installed, but PyOpenCL listed the platforms before Tandem could add it: "
    "put `from runtime import Runtime` before the first use of PyOpenCL"
)

missed: list[str] = []  # the wheel's library, if the loader has had its first query without it


def register_intel_wheel() -> None:
    """The wheel's own .icd file holds a dead path. The loader reads this variable once, at its first query."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        return
    listed = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    found = [os.path.normpath(file.locate()) for file in files if file.name == "libintelocl.so"]
    if (loaded := loaded_drivers()) and not any(name.startswith("libintelocl") for _, name in loaded):
        missed.extend(found)
    os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, dict.fromkeys(listed + found)))
