"""One thread for each device, which a waiting caller may stand in for."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from schedulers import Placement


class Workers:
    def __init__(self, device_ids: Iterable[str], run: Callable[[Placement], None]) -> None:
        self._run = run
        self._threads = {id: ThreadPoolExecutor(1, f"tandem-{id}") for id in device_ids}
        self._busy = {id: threading.RLock() for id in self._threads}
        self._on_offer: dict[str, tuple[Placement, Future[None]]] = {}  # each device's latest, if it is short

    def assign(self, placement: Placement, short: bool) -> None:
        future = self._threads[placement.device.id].submit(self._run_alone, placement)
        if short:
            self._on_offer[placement.device.id] = (placement, future)

    def help_with(self, task_id: int | None) -> None:
        """Run short work, of one task or any, that its device's thread has not begun.

        Waking that thread and being woken by it take longer than a small kernel. Long work is
        left alone, because Ctrl-C cannot interrupt a call into the driver.
        """
        for id, busy in self._busy.items():
            while (offer := self._on_offer.get(id)) and task_id in (None, offer[0].task.id) and busy.acquire(False):
                try:
                    taken = self._on_offer.pop(id, None)
                    if taken and taken[1].cancel():
                        self._run(taken[0])
                finally:
                    busy.release()

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()

    def _run_alone(self, placement: Placement) -> None:
        with self._busy[placement.device.id]:
            self._run(placement)
