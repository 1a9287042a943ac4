"""Work side by side, also after the main thread has ended, when a ThreadPoolExecutor refuses it."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_threads(work: Sequence[Callable[[], T]], threads: int, name: str) -> list[T]:
    """The results, in order. Unless the caller is interrupted, all of it has ended when this returns or raises."""
    results = [Future[T]() for _ in work]
    left = iter(list(zip(work, results, strict=True)))

    def serve() -> None:
        for each, result in left:
            try:
                result.set_result(each())
            except BaseException as error:
                result.set_exception(error)

    started = [threading.Thread(target=serve, name=f"tandem-{name}") for _ in range(min(threads, len(work)))]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()
    return [result.result() for result in results]
