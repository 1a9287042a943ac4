"""Selectors decide which device runs which part of which kernel. See docs/selectors.md."""

from schedulers.contract import Device, Heap, Placement, Selector, Task, View, WakeAt
from schedulers.placing import by_class, dispatch, spread, whole

__all__ = [
    "Device",
    "Heap",
    "Placement",
    "Selector",
    "Task",
    "View",
    "WakeAt",
    "by_class",
    "dispatch",
    "spread",
    "whole",
]
