"""Tandem runs unmodified OpenCL kernels on all of a machine's CPUs and GPUs."""

import importlib.util
import os
from typing import TYPE_CHECKING

from runtime.errors import DataLost, Dropped, InputError, RunError, SelectorError, TandemError

if TYPE_CHECKING:
    from runtime.api.runtime import Runtime
    from runtime.cluster.client import Cluster as Cluster
    from runtime.pipeline.running import Pipeline
    from runtime.plan.arguments import LocalMemory, Sampler

__all__ = [
    "DataLost",
    "Dropped",
    "InputError",
    "LocalMemory",
    "Pipeline",
    "RunError",
    "Runtime",
    "Sampler",
    "SelectorError",
    "TandemError",
]

# Loaded on first use, so that `--help` needs neither NumPy nor a driver.
_LAZY = {
    "Cluster": "runtime.cluster.client",  # not in __all__, since it needs an extra
    "Pipeline": "runtime.pipeline.running",
    "Runtime": "runtime.api.runtime",
    "LocalMemory": "runtime.plan.arguments",
    "Sampler": "runtime.plan.arguments",
}


def _refuse_other_schedulers() -> None:
    """A script's folder comes first on the path, and the name is a natural one for a file of selectors."""
    if not ((found := importlib.util.find_spec("schedulers")) and found.origin):
        return
    if not any(os.path.exists(f"{folder}/contract.py") for folder in found.submodule_search_locations or ()):
        raise ImportError(f"{found.origin} hides Tandem's own package `schedulers`; give yours another name")


_refuse_other_schedulers()


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
