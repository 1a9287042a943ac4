"""Two dumps side by side. A difference counts only if it stands out from the noise of both."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from runtime.errors import InputError
from runtime.measure.noise import LEAST_SAMPLES, is_faster
from runtime.report.dumps import Profile
from runtime.report.tables import Table, dimensions, milliseconds, notes

# Repeats in one process are more alike than two processes are, by about this share and this many seconds.
_MARGINS = {"kernel": (0.05, 20e-6), "run": (0.1, 100e-6), "makespan": (0.1, 500e-6)}

Key = tuple[str, str, str, str, str]  # the launch's digest, what, where, its size, and which time


class Change(Struct):
    name: str
    device: str
    size: str
    time: str
    old_s: float
    new_s: float
    verdict: Literal["faster", "slower", "within noise", "too few runs"]


class Comparison(Struct):
    changes: list[Change]
    notes: list[str]


def compare(old: Profile, new: Profile) -> Comparison:
    before, after, changes = _samples(old), _samples(new), []
    for key in (key for key in before if key in after):
        a, b, (share, least_s) = before[key], after[key], _MARGINS[key[-1]]
        margin = share + least_s / min(map(statistics.median, (a, b)))
        change = Change(*key[1:], statistics.median(a), statistics.median(b), "within noise")
        if min(len(a), len(b)) < LEAST_SAMPLES:
            change.verdict = "too few runs"
        elif is_faster(a, b, margin) or is_faster(b, a, margin):
            change.verdict = "faster" if change.new_s < change.old_s else "slower"
        changes.append(change)
    if not changes:
        raise InputError("the two dumps have no launch and device in common, and no selector")
    remarks = [
        f"{count} measurement(s) are in only one of the dumps" for count in [len(before.keys() ^ after)] if count
    ]
    was, now = (
        {each.id: f"{each.name} ({each.driver}, {each.compute_units} units)" for each in p.devices} for p in (old, new)
    )
    remarks += [f"{id} was {was[id]}, and is {now[id]}" for id in was if was[id] != now.get(id, was[id])]
    remarks += [f"the jobs differ: {old.job} and {new.job}"] if old.job != new.job else []
    remarks += [f"--set differs: {old.params} and {new.params}"] if old.params != new.params else []
    swept = [[part.params for run in each.runs for part in run.parts if part.params] for each in (old, new)]
    remarks += ["--sweep differs, so the makespans are of different work"] * (swept[0] != swept[1])
    return Comparison(changes, remarks)


def _samples(profile: Profile) -> dict[Key, list[float]]:
    found = dict[Key, list[float]]()
    for row in profile.rows:
        case = (row.launch, row.kernel, row.device, dimensions(row.size))
        found |= {(*case, "run"): row.runs_s, (*case, "kernel"): row.kernels_s}
    return found | {("", run.selector, "", "", "makespan"): run.makespans_s or [run.makespan_s] for run in profile.runs}


def describe_comparison(comparison: Comparison) -> Iterator[Table | str]:
    rows = [
        (
            c.name,
            c.device,
            c.size,
            c.time,
            milliseconds(c.old_s),
            milliseconds(c.new_s),
            f"{c.new_s / c.old_s - 1:+.0%}",
            c.verdict,
        )
        for c in comparison.changes
    ]
    numeric = ("old ms", "new ms", "change")
    yield Table(("kernel or selector", "device", "size", "time", *numeric, "verdict"), rows, ("size", *numeric))
    counts = Counter(change.verdict for change in comparison.changes)
    yield "\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    yield from notes(comparison.notes)
