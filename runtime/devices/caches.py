"""Keeps other software's caches from stopping a run. Both settings are read once, on loading."""

import atexit
import contextlib
import importlib
import os
import shutil
import tempfile

import platformdirs


def load_pyopencl() -> None:
    """Without its cache, which raises if it is damaged, locked or read-only. Child processes keep theirs."""
    given = "PYOPENCL_NO_CACHE" in os.environ
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    try:
        importlib.import_module("pyopencl")
    finally:
        if not given:
            del os.environ["PYOPENCL_NO_CACHE"]


def give_pocl_a_cache() -> None:
    """It offers no device, or builds nothing, unless it can write there."""
    folder = os.environ.get("POCL_CACHE_DIR") or os.path.join(platformdirs.user_cache_dir("pocl"), "kcache")
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK):
        os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
