"""A run's history as spans of time: when devices were busy, the lanes of a Gantt chart, and the critical path."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runtime.report.dumps import HistoryRow, Run

PHASES = ("write", "kernel", "read")
_JITTER_S = 2e-4  # in setting a device's clock by the host's

Span = tuple[float, float]


class Bar(NamedTuple):
    start_s: float
    end_s: float
    row: int


class Lane(NamedTuple):
    """Its bars are in order and do not overlap. Commands that ran side by side get more lanes."""

    device: str
    phase: str
    bars: list[Bar]


def _spans(row: HistoryRow) -> Iterator[tuple[str, float, float]]:
    """An untimed launch is all kernel."""
    if not row.phases:
        yield "kernel", row.start_s, row.end_s
    for name, phase in row.phases.items():
        yield name, phase.start_s, max(phase.start_s, phase.end_s)


def busy_spans(history: Sequence[HistoryRow]) -> dict[str, list[Span]]:
    """When each device was copying or computing."""
    busy: dict[str, list[Span]] = defaultdict(list)
    for start, end, device in sorted((start, end, row.device) for row in history for _, start, end in _spans(row)):
        if (own := busy[device]) and start <= own[-1][1]:
            own[-1] = own[-1][0], max(own[-1][1], end)
        else:
            own.append((start, end))
    return busy


def note_busy_shares(run: Run) -> None:
    spans, untimed = busy_spans(run.history), {row.device for row in run.history if not row.phases}
    until_s = run.recorded_s or run.makespan_s
    for device in run.devices:
        busy_s = sum(end - start for start, end in spans.get(device.id, ()) if start < until_s)
        device.busy_share = None if device.id in untimed else busy_s / until_s


def idle_spans(run: Run) -> dict[str, list[Span]]:
    busy, idle = busy_spans(run.history), {}
    for device in run.devices:
        edges = [0, *(edge for span in busy[device.id] for edge in span), run.recorded_s or run.makespan_s]
        idle[device.id] = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
    return idle


def lanes(run: Run) -> list[Lane]:
    """By device and phase. Every device has a kernel lane."""
    bars: dict[tuple[str, str], list[Bar]] = defaultdict(list)
    for index, row in enumerate(run.history):
        for name, start_s, end_s in _spans(row):
            bars[row.device, name].append(Bar(start_s, end_s, index))
    found = []
    for device, phase in ((device.id, phase) for device in run.devices for phase in PHASES):
        packed: list[list[Bar]] = [[]] if phase == "kernel" else []
        for bar in sorted(bars[device, phase]):
            latest_s = bar.start_s + min(_JITTER_S, (bar.end_s - bar.start_s) / 2) + 1e-9
            if (free := next((lane for lane in packed if not lane or lane[-1].end_s <= latest_s), None)) is None:
                packed.append(free := [])
            start_s = max(bar.start_s, free[-1].end_s) if free else bar.start_s
            free.append(Bar(start_s, max(start_s, bar.end_s), bar.row))
        found += [Lane(device, phase, lane) for lane in packed]
    return found


def critical_path(run: Run) -> list[int]:
    """The rows that decided when the run ended, in order.

    From the last to end, it steps back to whichever could have held that one up the longest: a chunk
    on the same device, or one of an entry that it follows. Kernels count, since copies overlap with them.
    """
    history = run.history
    kernels = [(p.start_s, p.end_s) if (p := row.phases.get("kernel")) else (row.start_s, row.end_s) for row in history]
    groups: dict[int | str, list[tuple[float, int]]] = defaultdict(list)
    for index, row in enumerate(history):
        groups[row.device].append((kernels[index][1], index))
        groups[row.task].append((kernels[index][1], index))
    for group in groups.values():
        group.sort()
    path = [max(range(len(history)), key=lambda index: history[index].end_s)] if history else []
    while path:
        row, (start_s, end_s) = history[path[-1]], kernels[path[-1]]
        latest_s = start_s + min(_JITTER_S, (end_s - start_s) / 2)
        limit, before = min((latest_s, len(history)), (end_s, path[-1] - 1)), []
        for key in (row.device, *(run.follows[row.task] if 0 <= row.task < len(run.follows) else ())):
            if count := bisect_right(groups[key], limit):
                ended_s, index = groups[key][count - 1]
                # Results that must cross to another device hold it up until they have come back.
                before.append((ended_s if history[index].device == row.device else history[index].end_s, index))
        if not before:
            break
        path.append(max(before)[1])
    return path[::-1]
