"""Makes the CPU driver that pip installed visible to the OpenCL loader."""

import importlib.metadata
import os

INSTALL_HELP = """Install a driver:
  x86-64 Linux:      python -m pip install intel-opencl-rt intel-cmplr-lib-rt
  Debian or Ubuntu:  sudo apt-get install pocl-opencl-icd"""


def register_intel_wheel() -> None:
    """The wheel's own .icd file holds a dead path. The loader reads this variable once, at its first query."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        return
    listed = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    found = [os.path.normpath(file.locate()) for file in files if file.name == "libintelocl.so"]
    os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, dict.fromkeys(listed + found)))
