"""Tandem runs unmodified OpenCL kernels on all of a machine's CPUs and GPUs."""

import importlib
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


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
