"""The self-contained HTML report, and the Gantt chart as SVG."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2

from runtime.report import charts, gantt, measurements, runs, tables
from runtime.report.dumps import Profile, Run


def _render(template: str, all_runs: Sequence[Run], **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"duration": tables.duration, "percent": tables.percent, "name": lambda job: Path(job).name}
    longest_s = max((run.makespan_s for run in all_runs), default=1)
    shared = {"runs": all_runs, "longest_s": longest_s, "colours": gantt.kernel_colours(all_runs)}
    return environment.get_template(template).render(charts=charts, gantt=gantt, **shared, **values)


def html(profiles: Sequence[Profile]) -> str:
    all_runs = [run for profile in profiles for run in profile.runs]
    return _render("page.html", all_runs, profiles=profiles, describe=runs, measurements=measurements)


def plots(title: str, figures: Iterable[charts.Chart], parts: Iterable[tables.Table | str]) -> str:
    return _render("plots.html", (), title=title, plots=figures, parts=parts)


def svg(all_runs: Sequence[Run]) -> str:
    return _render("gantt.svg", all_runs)
