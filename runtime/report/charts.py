"""The geometry of the page's small charts. The templates only draw it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.measure.utilization import Peaks, Rates
from runtime.report.dumps import KernelRow, Profile, Row, Sweep
from runtime.report.tables import dimensions, duration, giga, percent

# The first six are Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#999933",
    "#882255", "#8c564b", "#9467bd", "#145a32", "#5d6d7e", "#e6439a", "#17a5b0", "#222222",
)  # fmt: skip
LEFT, TOP, BOTTOM = 52, 12, 38  # margins
_LINE = 11  # a label's height


def round_ticks(most: float, count: int) -> list[float]:
    """Up to `count` steps of 1, 2 or 5 times a power of ten, from 0."""
    unit = 10 ** math.floor(math.log10(most / count))
    step = next(unit * each for each in (1, 2, 5, 10) if unit * each * count >= most)
    return [step * index for index in range(int(most / step) + 1)]


class Axis(NamedTuple):
    label: str
    ticks: Sequence[float]  # the first and last are its ends
    log: bool

    @classmethod
    def around(cls, label: str, values: Sequence[float], marks: Sequence[int] = (1,)) -> "Axis":
        """Logarithmic, with ticks at the `marks` times powers of ten."""
        powers = range(math.floor(math.log10(min(values))) - 1, math.ceil(math.log10(max(values))) + 2)
        ticks = [mark * 10.0**power for power in powers for mark in marks]
        low, high = max(t for t in ticks if t < min(values)), min(t for t in ticks if t > max(values))
        inside = [tick for tick in ticks if low <= tick <= high]
        return cls.around(label, values) if len(inside) > 8 and len(marks) > 1 else cls(label, inside, True)

    @classmethod
    def up_to(cls, label: str, most: float) -> "Axis":
        ticks = round_ticks(most, 7)
        return cls(label, ticks if ticks[-1] >= most else [*ticks, ticks[-1] + ticks[1]], False)

    def share(self, value: float) -> float:
        low, high, value = (math.log(each) if self.log else each for each in (self.ticks[0], self.ticks[-1], value))
        return (value - low) / (high - low)


class Dot(NamedTuple):
    x: float
    y: float
    colour: str
    tip: str
    marked: bool = False
    label: str = ""
    label_y: float = 0


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    width: int
    height: int
    lines: list[tuple[str, str, list[tuple[float, float]]]] = field(default_factory=list)  # name, colour, points
    dots: list[Dot] = field(default_factory=list)

    def at(self, x: float, y: float) -> tuple[float, float]:
        across, up = self.x.share(x) * (self.width - LEFT - 16), self.y.share(y) * (self.height - TOP - BOTTOM)
        return round(LEFT + across, 1), round(self.height - BOTTOM - up, 1)


def class_charts(sweeps: Sequence[Sweep]) -> Iterator[Chart]:
    for task, kernel in sorted({(sweep.task, sweep.kernel) for sweep in sweeps}):
        own = [sweep for sweep in sweeps if (sweep.task, sweep.kernel) == (task, kernel)]
        if not (times := [1e3 * each for sweep in own for each in sweep.classes_s if each]):
            continue
        classes = Axis("class: tenths on the GPU", range(11), False)
        chart = Chart(f"{task} {kernel}", classes, Axis.around("ms", times, (1, 2, 5)), 300, 190)
        for index, sweep in enumerate(reversed(own)):
            colour, name = COLOURS[index % len(COLOURS)], dimensions(sweep.size)
            points = {each: seconds for each, seconds in enumerate(sweep.classes_s) if seconds}
            chart.lines.append((name, colour, [chart.at(each, 1e3 * seconds) for each, seconds in points.items()]))
            for each, seconds in points.items():
                tip = f"{name}, class {each}: {duration(seconds)}"
                chart.dots.append(Dot(*chart.at(each, 1e3 * seconds), colour, tip, each == sweep.best_class))
        yield chart


def rooflines(profile: Profile) -> Iterator[Chart]:
    """Of the launches at the job's own size, or else of the first run."""
    rows: list[Row | KernelRow] = [row for row in profile.rows if not row.params]
    rows = rows or [row for run in profile.runs[:1] for row in run.kernels]
    for device in profile.devices:
        own = [(row.kernel, row.rates) for row in rows if row.device == device.id]
        kernels = [(name, rates) for name, rates in own if (rates.flops_per_s or 0) > 0 and rates.bytes_per_s > 0]
        if device.peaks and kernels:
            yield _roofline(f"{device.id}: {device.name}", device.peaks, kernels)


def _roofline(title: str, peaks: Peaks, kernels: Sequence[tuple[str, Rates]]) -> Chart:
    points = [((r.flops_per_s or 0) / r.bytes_per_s, (r.flops_per_s or 0) / 1e9) for _, r in kernels]
    ridge, stream = peaks.flops_per_s / peaks.bytes_per_s, peaks.bytes_per_s / 1e9
    x = Axis.around("FLOP a byte", [ridge, *(x for x, _ in points), 2 * max(points)[0]])
    y = Axis.around("GFLOP/s", [peaks.flops_per_s / 1e9, stream * x.ticks[0], *(y for _, y in points)])
    chart, first, last = Chart(title, x, y, 520, 360), x.ticks[0], x.ticks[-1]
    for name, colour, top in (("floats", "#333", peaks.flops_per_s), ("doubles", "#aaa", peaks.double_flops_per_s)):
        if top and top / peaks.bytes_per_s > first:
            roof = [(first, stream * first), (top / peaks.bytes_per_s, top / 1e9), (last, top / 1e9)]
            chart.lines.append((f"peak in {name}", colour, [chart.at(*point) for point in roof]))
    for (across, down), (name, rates) in sorted(
        zip([chart.at(*p) for p in points], kernels, strict=True), key=lambda p: p[0][1]
    ):
        label = name if all(dot.label != name for dot in chart.dots) else ""
        near = [dot.label_y for dot in chart.dots if dot.label and abs(dot.x - across) < 70]
        tip = f"{name}: {giga(rates.flops_per_s)} GFLOP/s ({percent(rates.flop_share)} of peak), "
        tip += f"{giga(rates.bytes_per_s)} GB/s ({percent(rates.byte_share)})" + ", estimated" * rates.flops_estimated
        chart.dots.append(
            Dot(
                across, down, COLOURS[rates.flops_estimated], tip, False, label, max([down, *(y + _LINE for y in near)])
            )
        )
    return chart
