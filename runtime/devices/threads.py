"""Sharing a list of jobs between the calling thread and a few others."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def share(pool: ThreadPoolExecutor, work: Callable[[T], R], jobs: Sequence[T], threads: int) -> list[R]:
    """The jobs' results, in no particular order. Even on an error, returns only when no job is running."""
    if len(jobs) < 2 or threads < 2:
        return [work(job) for job in jobs]
    waiting, results = iter(jobs), []

    def take_turns() -> None:
        for job in waiting:
            results.append(work(job))

    helpers = [pool.submit(take_turns) for _ in range(min(threads, len(jobs)) - 1)]
    try:
        take_turns()
    finally:
        # A helper that has not begun has nothing left to do, and waiting for it could deadlock.
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
    return results
