"""Selectors decide which device runs which part of which kernel. See docs/selectors.md."""

from schedulers.contract import Device, Drop, Estimate, Heap, Placement, Request, Selector, Task, View, WakeAt
from schedulers.placing import able, by_class, dispatch, spread, whole

__all__ = [
    "Device",
    "Drop",
    "Estimate",
    "Heap",
    "Placement",
    "Request",
    "Selector",
    "Task",
    "View",
    "WakeAt",
    "able",
    "by_class",
    "dispatch",
    "spread",
    "whole",
]
