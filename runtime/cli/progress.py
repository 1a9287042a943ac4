"""A progress bar for runs that take long enough to need one."""

import math
from collections.abc import Sequence
from concurrent.futures import wait

from runtime.api.kernel import Request
from runtime.api.task import Task

_QUIET_S = 0.5
_REFRESH_S = 0.2


def show_progress(requests: Sequence[Request], tasks: Sequence[Task]) -> None:
    """Returns when the tasks are done. Each kernel counts the same."""
    if not wait(tasks, _QUIET_S).not_done:
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task(f"running {len(tasks)} kernel(s)", total=len(tasks))
        while True:
            done = sum(
                math.prod(record.size) / math.prod(request.launch.layout.grid.size)
                for request, task in zip(requests, tasks, strict=True)
                for record in task.history
            )
            progress.update(bar, completed=done)
            if not wait(tasks, _REFRESH_S).not_done:
                return
