"""What is shown of a comparison of deadline policies."""

from collections.abc import Iterator

from runtime.job.model import describe_params
from runtime.report.charts import COLOURS, Axis, Chart, Dot
from runtime.report.tables import Table, milliseconds, percent
from runtime.serve.comparison import Report


def describe_serving(report: Report) -> Iterator[Table | str]:
    numeric: tuple[str, ...] = ("solo ms", "target ms")
    jobs = [
        (job.name, describe_params(job.params), *map(milliseconds, (job.solo_s, job.target_s))) for job in report.jobs
    ]
    yield Table(("job", "size", *numeric), jobs, numeric, "Jobs")
    numeric = ("p50 ms", "p99 ms", "missed", "dropped", "late", "goodput /s")
    rows = [
        (
            "trace" if s.load is None else f"{s.load:g}",
            s.policy,
            milliseconds(s.p50_s),
            milliseconds(s.p99_s),
            percent(s.miss_share),
            s.dropped,
            s.late,
            f"{s.goodput_per_s:,.1f}",
        )
        for s in report.scores
    ]
    legend = "A request misses if it is dropped, refused or late. The latencies are of those that ran to their end."
    yield Table(("load", "policy", *numeric), rows, numeric, f"{report.scores[0].requests:,} requests each", legend)
    yield f"\non {'; '.join(report.devices)}"
    yield f"a load of 1 is what fcfs can serve: {report.capacity_per_s:,.1f} requests a second"
    if report.corun_error is not None:
        yield f"mean error of the predicted time of groups run side by side: {report.corun_error:.1%}"
    if report.more_goodput is not None:
        misses = "they missed none" if report.fewer_misses is None else f"misses {-report.fewer_misses:+z.0%}"
        yield f"headroom against the best other policy at each load: {misses}, goodput {report.more_goodput:+z.0%}"


def load_charts(report: Report) -> Iterator[Chart]:
    scores = sorted(report.scores, key=lambda score: score.load or 0)
    figures = {
        "Misses, %": [100 * score.miss_share for score in scores],
        "Goodput, requests a second": [score.goodput_per_s for score in scores],
        "p99 latency, ms": [1e3 * (score.p99_s or 0) for score in scores],
    }
    for title, values in figures.items():
        chart = Chart(title, Axis.up_to("load", scores[-1].load or 1), Axis.up_to("", max(values) or 1), 400, 280)
        for colour, policy in zip(COLOURS, dict.fromkeys(score.policy for score in scores), strict=False):
            own = [
                (score.load or 0, value) for score, value in zip(scores, values, strict=True) if score.policy == policy
            ]
            chart.lines.append((policy, colour, [chart.at(*point) for point in own]))
            chart.dots += [Dot(*chart.at(x, y), colour, f"{policy} at {x:g}: {y:.1f}") for x, y in own]
        yield chart
