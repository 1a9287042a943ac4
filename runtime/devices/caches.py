"""Keeps PyOpenCL's cache from stopping a run. The setting is read once, on loading."""

import importlib
import os


def load_pyopencl() -> None:
    """Without its cache, which raises if it is damaged, locked or read-only. Child processes keep theirs."""
    given = "PYOPENCL_NO_CACHE" in os.environ
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    try:
        importlib.import_module("pyopencl")
    finally:
        if not given:
            del os.environ["PYOPENCL_NO_CACHE"]
