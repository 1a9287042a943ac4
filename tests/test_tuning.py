"""`tandem tune`, its results in later runs, and online tuning."""

import json
import math
import random

import numpy as np
import pytest

from runtime import InputError, Runtime
from runtime.access.grid import Grid
from runtime.plan.calls import Setting, Traits
from runtime.tune import online, results
from runtime.tune.results import Candidate, Result, Trial
from runtime.tune.search import next_candidate
from runtime.tune.space import FACTORS, points

GPU = Traits(1024, (1024, 1024, 64), True, True)
# WORK changes only the time, unless it is one of the values that misbehave.
KERNEL = """
__kernel void k(__global float *x, __global volatile int *never) {
    int i = get_global_id(0);
    float spin = x[i];
    for (int turn = 0; turn < WORK; turn++) spin = spin * 0.5f + 1;
#if WORK == 1
    x[i] += 1;
#elif WORK == 2
    this does not build;
#elif WORK == 3
    x[((long)never[0] + 1) << 44] = 0;
#elif WORK == 4
    while (!never[0]);
#endif
    x[i] += spin < 0 ? 5 : 2 + 0 * get_local_id(0);
}"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def job(write):
    def job(values, **more):
        write("k.cl", KERNEL)
        buffers = {"x": {"dtype": "float", "shape": "n", "init": 1}, "never": {"dtype": "int", "shape": 1}}
        entry = {"name": "k", "src": "k.cl", "global": "n", "args": ["x", "never"], "tune": {"WORK": values}} | more
        return write("job.json", {"params": {"n": 4096}, "buffers": buffers, "kernels": [entry], "outputs": ["x"]})

    return job


def tuning_of(tandem, *argv):
    summary = tandem("run", *argv, "--devices", "cpu", "--explain", "--verify", "--json").json
    assert summary["verified"]
    return summary["explain"][0]["tuning"]


def test_failing_candidates_are_survived_and_the_best_is_used_and_ships(tandem, job, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.tune.session._BUILD_S", 5)
    monkeypatch.setattr("runtime.tune.session._PATIENCE", 2)
    path, shipped = job([20_000, 1, 2, 3, 4, 100]), tmp_path / "shipped.json"
    (found,) = tandem("tune", path, "--devices", "cpu", "--export", shipped, "--json").json["results"]
    problems = {dict(t["candidate"].get("defines", ())).get("WORK"): t.get("problem", "") for t in found["trials"]}
    assert "x[0] is 4.0, not 3.0" in problems[1] and "build" in problems[2]
    assert "crashed" in problems[3] and "did not end" in problems[4]
    assert found["best"] == {"defines": [["WORK", 100]]} and found["finished"]

    assert "WORK=100" in tuning_of(tandem, path)
    for unchecked in (["--set", "n=4032"], ["--no-tuning"], ["--reproducible"]):
        assert "WORK" not in tuning_of(tandem, path, *unchecked)
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path / "another machine"))
    assert "WORK" not in tuning_of(tandem, path)
    assert "WORK=100" in tuning_of(tandem, path, "--tuning", shipped, "--reproducible")


SKIPS = """__kernel void k(__global const float *x, __global float *y) {
    float sum = 0;
    for (int turn = 0; turn < 30000 / SKIP; turn++) sum += x[turn % 64];
    y[get_global_id(0) + 0 * get_local_id(0)] = sum + 1;
}"""


def test_defines_that_are_right_only_for_zeros_reach_no_other_entry_or_iteration(tandem, write):
    write("k.cl", SKIPS)
    buffers = {name: {"dtype": "float", "shape": 64, "init": int(name == "ones")} for name in ("x", "y", "z", "ones")}
    entry = {"name": "k", "src": "k.cl", "global": 64, "args": ["x", "y"], "tune": {"SKIP": [1, 100]}}
    loop = {"repeat": 2, "swap": [["x", "y"]], "kernels": [entry]}
    path = write(
        "job.json",
        {"buffers": buffers, "kernels": [entry | {"args": ["x", "z"]}, entry | {"args": ["ones", "z"]}, loop]},
    )
    found = tandem("tune", path, "--devices", "cpu", "--json").json["results"]
    assert [bool(each["best"]) for each in found] == [True, False, False]
    assert "after the loop" in found[2]["trials"][1]["problem"] and "SKIP=100" in tuning_of(tandem, path)


def test_an_entry_that_uses_an_index_gets_its_defines(tandem, job):
    document = json.loads((path := job([20_000, 100], flops="i")).read_text())
    path.write_text(json.dumps(document | {"kernels": [{"repeat": 3, "index": "i", "kernels": document["kernels"]}]}))
    assert tandem("tune", path, "--devices", "cpu", "--budget", 999_999_999).status == 0
    assert "WORK=100" in tuning_of(tandem, path)


def test_a_source_that_overrides_a_tuned_define_is_refused(tandem, job, write):
    path = job([5, 6])
    write("k.cl", "#define WORK 7\n" + KERNEL)
    assert "#ifndef WORK" in tandem("tune", path).err


def test_the_default_stays_unless_it_is_beaten(tandem, job):
    (found,) = tandem("tune", job([100, 20_000]), "--devices", "cpu", "--json").json["results"]
    assert found["best"] == {} and len(found["trials"]) == 2


def test_it_resumes_and_leaves_a_telling_local_size_alone(tandem):
    def trials(*options):
        command = ["tune", "example:saxpy", "--set", "n=65536", "--devices", "cpu", "--json"]
        return tandem(*command, *options).json["results"][0]["trials"]

    first, more = trials("--trials", 2), trials("--trials", 4)
    assert len(more) == 4 and more[:2] == first and all("seconds" in trial for trial in more)
    assert len(trials("--trials", 1, "--fresh")) == 1
    assert "may depend on the local size" in tandem("tune", "example:reduction", "--devices", "cpu").out


def test_a_spent_budget_is_said_and_stores_nothing_false(tandem, cache):
    result = tandem("tune", "example:saxpy", "--budget", "0.001")
    assert result.status == 0 and "the budget ran out" in result.out and not list(cache.glob("tuning/*/*"))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"coarsen": 0}, "from 1 to 64"),
        ({"coarsen": {"tpu": 2}}, "not for 'tpu'"),
        ({"flops": "-n"}, "flops: -4096 is not a count"),
        ({"tune": {"n": [1]}}, "already a param"),
        ({"tune": {"WORK": []}}, "length >= 1"),
        ({"tune": {name: list(range(11)) for name in "ABC"}}, "at most 1,024"),
    ],
)
def test_bad_entries(tandem, job, entry, words):
    result = tandem("tune", job([5], **entry))
    assert result.status == 2 and "kernels[0] (k)" in result.err and words in result.err


def test_files_that_are_not_tuning_results(tandem, job, write):
    path = job([5])
    before = path.read_bytes()
    assert "not a file from" in tandem("tune", path, "--export", path).err and path.read_bytes() == before
    assert "version 9" in tandem("run", path, "--tuning", write("later.json", {"version": 9, "results": []})).err


COUNT = "__kernel void count(__global int *x) { x[get_global_id(1) * get_global_size(0) + get_global_id(0)] += 1; }"


def plant(rt, source, size, best):
    """A result for each device, as if it had been found."""
    request = rt.kernel(source, "count").checker.check(size, None, [np.zeros(size, np.int32)], None, None, None)
    operations = request.shape.layout.footprint.operations
    for device in rt.hardware:
        key = request.shape.costs.key
        results.store(Result("count", key, device.model, device.driver, "x", size, operations, best, 1, 2, True))


@pytest.mark.parametrize("best", [Candidate((16, 8)), Candidate((32, 2), 4), Candidate((1 << 20, 1)), Candidate((8,))])
@pytest.mark.parametrize("select", ["eft", "baseline"])
def test_results_apply_to_nearby_sizes_and_to_chunks(best, select):
    with Runtime(standin_gpu=True) as rt:
        plant(rt, COUNT, (256, 64), best)
    with Runtime(select, standin_gpu=True) as rt:
        count = rt.kernel(COUNT, "count")
        for size in [(256, 64), (240, 67), (16, 4)]:
            x = np.zeros(size, np.int32)
            for _ in range(3):
                count(size, None, x, partition=4).result()
            settings = count.checker.check(size, None, [x], None, None, None).shape.tuning.settings
            usable = size[0] > 16 and best.local in [(16, 8), (32, 2)]
            assert (x == 3).all() and {(each.local, math.prod(each.jam)) for each in settings.values()} == {
                (best.local, best.coarsen) if usable else (None, 1)
            }


@pytest.mark.parametrize(
    "body",
    [
        "x[get_global_id(0)] = get_local_size(0);",
        "__local int t[4]; t[get_global_id(0) % 4] = 4; x[get_global_id(0)] = 4;",
    ],
)
def test_no_result_or_hint_regroups_a_kernel_that_could_tell(body):
    source = f"__kernel void count(__global int *x) {{ {body} }}"
    with Runtime() as rt:
        plant(rt, source, (64,), Candidate((32,), 2))
    with Runtime() as rt:
        count, x = rt.kernel(source, "count", coarsen=2), np.zeros(64, np.int32)
        count((64,), (4,), x).result()
        assert set(count.checker.check((64,), (4,), [x], None, None, None).shape.tuning.settings.values()) == {
            Setting()
        }
    assert (x == 4).all()


def test_damaged_results_and_programs_are_misses(cache):
    def run():
        with Runtime() as rt:
            rt.kernel(COUNT, "count")((64, 4), None, x := np.zeros(256, np.int32))
            plant(rt, COUNT, (64, 4), Candidate((16, 2)))
        return x

    run()
    for path in [*cache.glob("tuning/*/*"), *cache.glob("programs/*")]:
        path.write_bytes(path.read_bytes()[:-40])
    assert (run() == 1).all()


def test_a_bad_factor_in_python():
    with Runtime() as rt, pytest.raises(InputError, match="whole number"):
        rt.kernel(COUNT, "count", coarsen=1.5)


def bowl(rng):
    """Made-up times, least at a random group size, width and factor."""
    items, width, turns = rng.uniform(6, 10), rng.uniform(4, 7), rng.uniform(0, 3)

    def seconds(candidate):
        x, y = candidate.local or (256, 1)
        offsets = (math.log2(x * y) - items, math.log2(x) - width, math.log2(candidate.coarsen) - turns)
        return 1e-3 * (1 + 0.05 * sum(each**2 for each in offsets))

    return seconds


@pytest.mark.parametrize("seed", range(10))
def test_a_fifth_of_the_trials_finds_the_best_of_a_smooth_space(seed):
    space, seconds, trials = points(Grid((4096, 4096), None, (0, 0)), GPU, 64, FACTORS), bowl(random.Random(seed)), []
    for _ in range(len(space) // 5):
        trials.append(Trial(candidate := next_candidate(space, trials), seconds(candidate)))
    assert trials[0].candidate == Candidate() and len({trial.candidate for trial in trials}) == len(trials)
    assert min(trial.seconds for trial in trials) < 1.05 * min(seconds(point.candidate) for point in space)


def online_tuner():
    space = points(Grid((4096, 4096), None, (0, 0)), GPU, 64, [1])
    return online.OnlineTuner(Result("k", "", "", "", "online", (4096, 4096), 1), lambda: space, True, lambda _: None)


def test_online_trials_stay_within_their_share_and_find_a_better_size():
    tuner, lost_s, seconds = online_tuner(), 0, bowl(random.Random(1))
    for launch in range(1, 20_000):
        tuner.earn(usual_s := seconds(tuner.result.best))
        if setting := tuner.propose():
            tuner.report(took_s := seconds(setting), took_s)
            lost_s += took_s - usual_s
        assert lost_s <= online.SHARE * launch * seconds(Candidate()) + 5 * usual_s
    assert tuner.result.finished and seconds(tuner.result.best) < 0.9 * seconds(Candidate())


def test_online_tuning_is_not_fooled_by_launches_that_get_shorter():
    tuner, rng = online_tuner(), random.Random(0)
    for launch in range(1000):
        tuner.earn(1)
        if tuner.propose():
            tuner.report(took_s := 0.99**launch * rng.uniform(0.97, 1.03), took_s)
    assert tuner.result.finished and tuner.result.best == Candidate()


@pytest.mark.parametrize(("select", "resident"), [("eft", True), ("eft", False), ("dynamic", True)])
def test_online_trials_run_each_launch_once_and_are_kept(select, resident, cache, monkeypatch):
    monkeypatch.setattr("runtime.tune.online.SHARE", 1e6)
    monkeypatch.setattr("runtime.tune.online._MOST_TRIALS", 3)
    monkeypatch.setattr("runtime.tune.library._WORTH_TUNING_S", 0)
    with Runtime(select, devices="cpu") as rt:
        x = rt.zeros((256, 256), np.int32) if resident else np.zeros((256, 256), np.int32)
        count = rt.kernel(COUNT, "count")
        with rt.record() as recording:
            for _ in range(30):
                count((256, 256), None, x).result()
        recording.replay(3)
        rt.wait()
        assert (np.asarray(x) == 120).all() and len(rt.history) == 120
    (path,) = cache.glob("tuning/*/*")
    (result,) = json.loads(path.read_text())["results"]
    assert result["finished"] and len(result["trials"]) == 3
