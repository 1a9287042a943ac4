"""The engine and the seed selectors, with no threads and no OpenCL."""

import random
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest

from runtime.engine.dependencies import Span
from runtime.engine.engine import Engine
from runtime.engine.estimates import Work
from runtime.engine.messages import Cancelled, ChunkDone, Finished, Submission, Submitted, Woken
from runtime.errors import SelectorError
from runtime.simulate.model import DescribedLink, DescribedTiming
from schedulers import Device, Placement, Task, WakeAt, whole
from schedulers.adbias import adbias
from schedulers.baseline import baseline
from schedulers.lookahead import lookahead
from tests.conftest import ROOT


def machine(gpus=1, cpus=1):
    return [Device(f"{kind}{n}", kind) for kind, count in (("gpu", gpus), ("cpu", cpus)) for n in range(count)]


def start(selector, tasks, devices=None, spans=None, **options):
    """`tasks` are (class, work-items), each with ten groups."""
    devices = devices or machine()
    ids = frozenset(device.id for device in devices)
    made = [Task(n, f"k{n}", partition, items, 10, ids) for n, (partition, items) in enumerate(tasks)]
    engine = Engine(devices, {id: DescribedLink(id, 1e9) for id in ids}, selector, "mine", **options)
    works = [Work((), DescribedTiming(dict.fromkeys(ids, task.items / 1000))) for task in made]
    submissions = [Submission(task, spans[task.id] if spans else (), works[task.id]) for task in made]
    return engine, engine.handle(Submitted(submissions), 0)


def placed(instructions):
    return {(p.task.id, p.device.id, p.start, p.stop) for p in instructions if isinstance(p, Placement)}


def split(task, tenths):
    return {(task, "gpu0", 0, tenths), (task, "cpu0", tenths, 10)}


def apart(on_cpu, on_gpu):
    return {(task, device, 0, 10) for task, device in ((on_cpu, "cpu0"), (on_gpu, "gpu0")) if task is not None}


@pytest.mark.parametrize(
    ("selector", "tasks", "expected"),
    [
        (baseline, [(0, 9), (10, 9), (8, 9), (4, 1)], split(3, 4)),
        (baseline, [(7, 1), (7, 5)], split(1, 7)),
        (baseline, [(0, 1), (0, 2), (10, 4), (10, 3)], apart(1, 2)),
        (lookahead, [(8, 5), (2, 9)], apart(1, 0)),
        (lookahead, [(8, 5), (3, 9)], split(0, 8)),
        (lookahead, [(9, 1), (1, 1), (5, 9), (6, 7)], split(3, 6)),
        (lookahead, [(9, 1), (0, 5)], split(0, 9)),
        (adbias, [(9, 100), (2, 100)], apart(1, 0)),
        (adbias, [(6, 30), (4, 30), (0, 100)], apart(1, 0)),
        (adbias, [(6, 30), (4, 100)], apart(None, 0)),
        (adbias, [(6, 50), (4, 100)], split(0, 6)),
        (partial(adbias, threshold=0.6), [(6, 50), (4, 100)], apart(None, 0)),
        (adbias, [(5, 30), (4, 20), (0, 100)], split(1, 4)),
        (adbias, [(7, 1), (6, 1)], split(1, 6)),
    ],
)
def test_seed_selectors_follow_their_rules(selector, tasks, expected):
    assert placed(start(selector, tasks)[1]) == expected


def test_a_kernel_spreads_over_its_share_of_the_free_devices():
    _, alone = start(baseline, [(8, 1)], machine(4, 2))
    assert Counter(device[:3] for _, device, _, _ in placed(alone)) == {"gpu": 4, "cpu": 2}
    _, two = start(baseline, [(10, 1), (10, 1)], machine(4, 2))
    assert Counter(task for task, _, _, _ in placed(two)) == {0: 2, 1: 2}


def run_to_end(engine, instructions, rng):
    running, log = [], []
    while True:
        log += instructions
        running += [each for each in instructions if isinstance(each, Placement)]
        if not running:
            return log
        instructions = engine.handle(ChunkDone(running.pop(rng.randrange(len(running)))), 0)


def random_job(rng):
    tasks = [(rng.randint(0, 10), rng.randint(1, 99)) for _ in range(40)]
    starts = [[rng.randrange(60) for _ in range(2)] for _ in tasks]
    return tasks, [[Span(at, at + rng.randint(1, 9), rng.random() < 0.4) for at in pair] for pair in starts]


@pytest.mark.parametrize("selector", [baseline, lookahead, adbias])
@pytest.mark.parametrize("seed", range(10))
def test_every_group_runs_once_and_after_the_tasks_it_conflicts_with(selector, seed):
    rng = random.Random(seed)
    tasks, spans = random_job(rng)
    log = run_to_end(*start(selector, tasks, machine(rng.randint(1, 4), rng.randint(1, 2)), spans), rng)
    done, groups = set(), Counter()
    for entry in log:
        if isinstance(entry, Finished):
            assert entry.error is None
            done.add(entry.task.id)
            continue
        groups.update((entry.task.id, group) for group in range(entry.start, entry.stop))
        for earlier in set(range(entry.task.id)) - done:
            pairs = [(a, b) for a in spans[earlier] for b in spans[entry.task.id] if a.written or b.written]
            assert not any(a.start < b.stop and b.start < a.stop for a, b in pairs)
    assert done == set(range(40))
    assert groups == Counter((task, group) for task in range(40) for group in range(10))


def test_in_lockstep_the_order_of_completions_changes_no_placement():
    tasks, spans = random_job(random.Random(1))
    runs = [
        run_to_end(*start(lookahead, tasks, machine(3, 2), spans, lockstep=True), random.Random(n)) for n in range(5)
    ]
    assert all(placed(run) == placed(runs[0]) for run in runs)


def test_readers_of_one_buffer_run_together():
    assert placed(start(baseline, [(0, 1), (10, 1)], spans=[[Span(0, 9, False)]] * 2)[1]) == apart(0, 1)


def first(view):
    return next(iter(view.ready))


@pytest.mark.parametrize(
    ("selector", "complaint"),
    [
        (lambda view: 1 / 0, "raised ZeroDivisionError"),
        (lambda view: sys.exit(), "raised SystemExit"),
        (lambda view: [], "left every device idle"),
        (lambda view: [WakeAt(view.now_s)], "left every device idle"),
        (lambda view: [Placement(first(view), 0, 6, view.devices[0])] * 2, "twice"),
        (lambda view: [Placement(first(view), 0, 11, view.devices[0])], "not a range"),
        (lambda view: whole(first(view), Device("gpu9", "gpu")), "task and device objects"),
        (lambda view: ["cpu0"], "where a Placement"),
    ],
)
def test_a_faulty_selector_is_named_and_nothing_hangs(selector, complaint):
    log = run_to_end(*start(selector, [(5, 1), (5, 1)], spans=[[Span(0, 1, True)]] * 2), random.Random(0))
    errors = [entry.error for entry in log if isinstance(entry, Finished)]
    assert len(errors) == 2
    assert all(
        isinstance(error, SelectorError) and "mine" in str(error) and complaint in str(error) for error in errors
    )


def test_placing_the_last_task_twice_is_not_overlooked():
    log = run_to_end(*start(lambda view: whole(view.ready[0], view.devices[0]) * 2, [(5, 1)]), random.Random(0))
    assert "twice" in str(log[-1].error)


def test_a_selector_can_ask_to_be_woken():
    engine, answers = start(lambda view: baseline(view) if view.now_s >= 2 else [WakeAt(2)], [(0, 1)])
    assert answers == [WakeAt(2)]
    assert placed(engine.handle(Woken(), 2)) == apart(0, None)


def test_a_failure_fails_only_its_dependants():
    spans = [[Span(0, 1, True)], [Span(0, 1, False)], []]
    engine, (running,) = start(baseline, [(0, 9), (0, 1), (0, 1)], spans=spans)
    log = run_to_end(engine, engine.handle(ChunkDone(running, error := OSError()), 0), random.Random(0))
    assert {entry.task.id: entry.error for entry in log if isinstance(entry, Finished)} == {0: error, 1: error, 2: None}


def test_cancelling_lets_running_chunks_end():
    engine, (running,) = start(baseline, [(0, 9), (0, 1)])
    assert [entry.task.id for entry in engine.handle(Cancelled(OSError()), 0)] == [1]
    assert engine.handle(ChunkDone(running), 0) == [Finished(running.task, None)]


def test_selectors_and_the_engine_load_without_opencl():
    code = "import sys, schedulers.adbias; assert 'runtime' not in sys.modules; import runtime.engine.engine; "
    assert (
        subprocess.run([sys.executable, "-c", code + "assert 'pyopencl' not in sys.modules"], cwd=ROOT).returncode == 0
    )
