"""What the command line shows a person."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from runtime.api.jobs import JobResult
from runtime.report.explain import Explanation, describe_placement

_MOST_ROWS = 60


def plain_console() -> Console:
    """Names come from users' files, so nothing in them is markup. A pipe gets unwrapped lines."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        result.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        result.add_row(*map(str, row))
    return result


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


def size(nbytes: int) -> str:
    power = min(3, max(0, (nbytes.bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def print_run(console: Console, summary: Mapping[str, Any], result: JobResult) -> None:
    by_task = result.by_kernel()
    rows = [
        (
            task,
            records[0].kernel,
            describe_placement(records),
            f"{records[0].start_s * 1e3:.2f}",
            f"{max(record.end_s for record in records) * 1e3:.2f}",
            size(sum(record.bytes_in for record in records)),
            size(sum(record.bytes_out for record in records)),
        )
        for (task, _), records in sorted(by_task.items(), key=lambda item: item[0][0])[:_MOST_ROWS]
    ]
    numeric = ("start ms", "end ms", "in", "out")
    console.print(table(("#", "kernel", "ran on", *numeric), rows, ("#", *numeric)), soft_wrap=False)
    if len(by_task) > _MOST_ROWS:
        console.print(f"... and {len(by_task) - _MOST_ROWS} more; --json lists them all")
    console.print()
    for device in summary["devices"]:
        console.print(f"{device['id']}: {device['name']} ({device['driver']})")
    beside = ", ".join(
        f"{phase} {duration(seconds)}" for phase, seconds in result.seconds.items() if phase != "makespan"
    )
    console.print(f"makespan {duration(summary['makespan_s'])} with {summary['selector']}", style="bold")
    console.print(f"beside it: {beside}")
    for note in summary["notes"]:
        console.print(f"note: {note}")
    if summary.get("verified"):
        console.print(f"verified: {len(summary['verification'])} output(s) match a whole run on one device")


def print_explanations(console: Console, explanations: Sequence[Explanation]) -> None:
    for each in explanations:
        console.print(f"{each.task} {each.kernel}", style="bold")
        console.print(f"  class: {each.partition}\n  placement: {each.placement}\n  split: {each.split}")
        for buffer in each.buffers:
            console.print(f"  {buffer.name}: {buffer.rung}: {buffer.region} ({buffer.reason})")
        console.print()
