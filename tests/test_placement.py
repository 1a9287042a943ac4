"""Where loops go, on a made-up clock, and decisions that stand for like launches."""

from collections import Counter

import numpy as np
import pytest

from runtime import Runtime, SelectorError
from runtime.engine.dependencies import Span
from runtime.engine.engine import Engine
from runtime.engine.estimates import Operand, Part, Whereabouts, Work, cost_of
from runtime.engine.loops import TRIAL_SHARE, Family
from runtime.engine.messages import ChunkDone, Submission, Submitted
from runtime.job import load_job
from runtime.jobrun.jobs import run_job
from runtime.simulate.clock import makespan_s
from runtime.simulate.model import DescribedTiming, Machine
from runtime.simulate.recorded import Costs, job_graph
from schedulers import Placement, Task, WakeAt, whole
from schedulers.eft import Eft

US, MIB = 1e-6, 1 << 20
SOURCE = "__kernel void inc(__global int *y) { y[get_global_id(0)] += 1; }"


class Program:
    """Kernels that all update the same arrays, under eft. A device is `slower` than its estimates by a factor."""

    def __init__(self, kernels_s, nbytes, slower=None):
        self.machine, self.nbytes, self.slower = Machine.parse("gpu,cpu"), nbytes, slower or {}
        selector, self.asked = Eft(), 0
        self.engine = Engine(self.machine.devices, self.machine.links, lambda view: self._ask(selector, view), "eft")
        self.families = [Family(DescribedTiming({"cpu0": cpu_s, "gpu0": gpu_s})) for cpu_s, gpu_s in kernels_s]
        self.now_s, self.launches, self.data = 0.0, 0, None

    def _ask(self, selector, view):
        self.asked += 1
        return selector(view)

    def window(self, steps, kept=False):
        """Returns its time, and its launches by device. Unless they are `kept`, its arrays go back to the host."""
        start_s, devices, asked = self.now_s, Counter(), self.asked
        self.data = self.data or [Whereabouts(self.nbytes) for _ in range(3)]
        for family in self.families * steps:
            devices[device := self._launch(family)] += 1
        loop = self.families[0].loop
        if not kept:
            self.now_s += 3 * self.machine.links[device].copy_s(self.nbytes)
            loop.crossed(6, 6 * self.nbytes, False)
            loop.note_stay(self.launches)
            loop.data, self.data = {}, None
        if len(devices) == 1 and asked == self.asked:
            loop.samples[device].append((self.now_s - start_s, devices.total()))
        return self.now_s - start_s, devices

    def _launch(self, family):
        part, self.launches = Part(0, self.nbytes), self.launches + 1
        work = Work([Operand(each, part, part, len(self.families) == 1) for each in self.data], family.timing)
        costs = {id: cost_of(work, id, self.machine.links) for id in self.machine.links}
        task = Task(self.launches, "k", 5, 1024, 1, frozenset(costs))
        (placement,) = self.engine.handle(
            Submitted([Submission(task, [Span(0, 1, True)], work, None, family)]), self.now_s
        )
        cost = costs[device := placement.device.id]
        self.now_s += cost.moving_s - cost.down_s + cost.kernel_s * self.slower.get(device, 1)
        self.engine.handle(ChunkDone(placement), self.now_s)
        return device


@pytest.mark.parametrize("kept", [False, True])
def test_a_loop_goes_where_it_is_cheapest_as_a_whole_and_stays(kept):
    """Any one launch is cheaper on the CPU than the upload is, and the middle kernel is always quicker there."""
    program = Program([(800 * US, 20 * US), (10 * US, 20 * US), (800 * US, 20 * US)], 16 * MIB)
    (first_s, _), *later = [program.window(100, kept) for _ in range(60)]
    assert all(devices == {"gpu0": 300} for _, devices in later)
    assert first_s < 2 * later[-1][0] and program.asked < 60


def test_launches_that_each_pay_for_their_copies_stay_on_the_cpu():
    program = Program([(90 * US, 5 * US)], MIB)
    assert all(program.window(1)[1] == {"cpu0": 1} for _ in range(2000)) and program.asked < 8


def test_a_move_that_made_things_slower_is_taken_back_and_trying_stays_cheap():
    """The GPU looks a little slower than the CPU, and the CPU is slower than it looks. But the GPU is far worse."""
    program = Program([(50 * US, 60 * US)], 4096, slower={"cpu0": 2, "gpu0": 3})
    windows = [program.window(10, kept=True) for _ in range(3000)]
    on_the_gpu_s = sum(seconds for seconds, devices in windows if "gpu0" in devices)
    assert 0 < on_the_gpu_s < TRIAL_SHARE * program.now_s and windows[-1][1] == {"cpu0": 10}


def test_a_device_that_is_better_than_it_looked_is_found():
    program = Program([(50 * US, 60 * US)], 4096, slower={"cpu0": 3})
    windows = [program.window(10, kept=True) for _ in range(1000)]
    assert all(devices == {"gpu0": 10} for _, devices in windows[500:])


class Turns:
    """Each decision stands for so many more launches, and the next goes to the other device."""

    def __init__(self, reuse):
        self.reuse, self.asked = reuse, []

    def __call__(self, view):
        task = view.ready[0]
        self.asked.append(task.id)
        return whole(task, view.devices[len(self.asked) // 3 % 2], self.reuse)


@pytest.mark.parametrize("reuse", [0, 1, 7, 10**9])
@pytest.mark.parametrize("waits", [False, True])
def test_a_selector_is_spared_as_many_like_launches_as_it_says(reuse, waits):
    asked = []

    def select(view):
        asked.append(view.ready[0].id)
        return whole(view.ready[0], view.devices[0], reuse)

    with Runtime(select, tuning=False) as rt:
        inc, y = rt.kernel(SOURCE, "inc"), rt.zeros(64, np.int32)
        for _ in range(41):
            task = inc(64, None, y)
            waits and task.result()
        inc(32, None, y)
        assert y.numpy()[0] == 42
    assert asked == [0, *range(1, 41, reuse + 1), 41]  # the first finds its array on no device


@pytest.mark.parametrize("resident", [False, True])
def test_no_launch_overtakes_one_that_the_selector_holds_back(resident):
    due_s = {}

    def select(view):
        task = view.ready[0]
        if task.name == "twice" and view.now_s < due_s.setdefault(task.id, view.now_s + 0.05):
            return [WakeAt(due_s[task.id])]
        return whole(task, view.devices[0], 1000)

    source = SOURCE + "__kernel void twice(__global int *y) { y[get_global_id(0)] *= 2; }"
    with Runtime(select) as rt:
        inc, twice, y = rt.kernel(source, "inc"), rt.kernel(source, "twice"), np.zeros(64, np.int32)
        y = rt.array(y) if resident else y
        twice(32, None, y).result()
        for kernel in [inc] * 10 + [twice] + [inc] * 10:
            kernel(64, None, y)
        rt.wait()
        assert np.array(y).tolist() == [30] * 64


def test_reuse_is_a_count():
    with Runtime(lambda view: [Placement(view.ready[0], 0, 1, view.devices[0], -1)]) as rt:  # noqa: SIM117
        with pytest.raises(SelectorError, match="reuse -1"):
            rt.kernel(SOURCE, "inc")(1, None, np.zeros(1, np.int32)).result()


def test_the_simulator_makes_the_same_decisions(write):
    write("k.cl", SOURCE)
    loop = {"repeat": 60, "kernels": [{"name": "inc", "src": "k.cl", "global": 64, "args": ["y"]}]}
    job = load_job(write("job.json", {"buffers": {"y": {"dtype": "int", "shape": 64}}, "kernels": [loop]}))
    real, simulated = Turns(4), Turns(4)
    with Runtime(real, standin_gpu=True, devices="gpu0,cpu", tuning=False) as rt:
        assert set(run_job(rt, job).outputs["y"]) == {60}
        makespan_s(job_graph(rt, job, Costs())[0], Machine.parse("gpu,cpu"), simulated, "turns")
    assert real.asked == simulated.asked and len(real.asked) < 30
