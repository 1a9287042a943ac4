"""The cost model and its file."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest

from runtime import Runtime
from runtime.job import load_job
from runtime.jobrun.jobs import run_job
from runtime.measure.costs import CostModel, LaunchTiming
from runtime.measure.guess import Hardware, Size
from tests.conftest import ROOT

HARDWARE = {"gpu0": Hardware("a GPU", 64, True, False), "cpu0": Hardware("a CPU", 8, False, True)}
N = 1 << 24


def timing(path, items=N, text="source", options=(), hardware=HARDWARE):
    model = CostModel(hardware, path)
    return model, LaunchTiming(model.kernel(text, options, "k"), Size(items, 100))


def observe(launch, device, *seconds, items=N):
    for each in seconds:
        launch.observe(device, items, False, each, each)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "costs.sqlite"


def test_timings_replace_the_guess_and_scale_to_other_sizes(path):
    model, launch = timing(path)
    assert not launch.measured("cpu0")
    observe(launch, "cpu0", 0.5)
    model.save()
    _, larger = timing(path, 4 * N)
    assert larger.measured("cpu0") and not larger.measured("gpu0")
    assert larger.seconds("cpu0", 1, False) == pytest.approx(2, rel=0.01)
    assert larger.seconds("cpu0", 0.125, False) == pytest.approx(0.25, rel=0.01)


@pytest.mark.parametrize(
    "seconds", [(9, 0.1), (9, 0.1, 0.1, 7, 0.1), (0.1, 0.1, 0.1, 8, 9), (5, 5, 5, 5, 5, 0.1, 0.1, 0.1)]
)
def test_a_cold_start_spikes_and_old_times_do_not_count(path, seconds):
    _, launch = timing(path)
    observe(launch, "cpu0", *seconds)
    assert launch.seconds("cpu0", 1, False) == pytest.approx(0.1)


def test_a_tiny_launch_says_nothing_about_a_huge_one(path):
    _, launch = timing(path)
    observe(launch, "cpu0", 20e-6, items=64)
    assert not launch.measured("cpu0")


def test_a_starved_device_is_tried_again_and_its_spikes_forgotten(path):
    model, launch = timing(path)
    observe(launch, "gpu0", 0.2, 0.2, 0.2)
    observe(launch, "cpu0", *[0.05] * 20)
    assert launch.measured("gpu0")
    observe(launch, "cpu0", *[0.05] * 200)
    model.save()
    model, launch = timing(path)
    assert not launch.measured("gpu0") and launch.seconds("gpu0", 1, False) < 0.01
    observe(launch, "gpu0", 0.0005, items=N // 8)
    model.save()
    assert timing(path)[1].seconds("gpu0", 1, False) < 0.01


@pytest.mark.parametrize(
    "other", [{"text": "other"}, {"options": ("-O0",)}, {"hardware": {"cpu0": Hardware("new driver", 8, False, True)}}]
)
def test_timings_belong_to_one_source_options_and_driver(path, other):
    model, launch = timing(path)
    observe(launch, "cpu0", 0.5)
    model.save()
    assert not timing(path, **other)[1].measured("cpu0")


def test_processes_that_save_at_once_lose_nothing(path):
    code = """import sys, pathlib
from tests.test_costs import observe, timing
for turn in range(10):
    model, launch = timing(pathlib.Path(sys.argv[1]), text=f"{sys.argv[2]} {turn}")
    observe(launch, "cpu0", 0.5)
    model.save()"""
    processes = [subprocess.Popen([sys.executable, "-c", code, path, str(n)], cwd=ROOT) for n in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert all(timing(path, text=f"{n} {turn}")[1].measured("cpu0") for n in range(4) for turn in range(10))


def test_a_damaged_file_is_set_aside_and_a_later_version_left_alone(path):
    path.write_bytes(b"rubbish" * 999)
    model, launch = timing(path)
    observe(launch, "cpu0", 0.5)
    model.save()
    assert timing(path)[1].measured("cpu0") and path.with_suffix(".damaged").exists()
    database = sqlite3.connect(path)
    database.execute("PRAGMA user_version = 99")
    database.close()
    before = path.read_bytes()
    model, launch = timing(path)
    observe(launch, "gpu0", 0.5)
    model.save()
    assert not launch.measured("cpu0") and path.read_bytes() == before


@pytest.mark.parametrize(
    "damage", ["items = 9e999", "operations = 9e999", "seconds = 'x'", "group_items = CAST(x'ff' AS TEXT)"]
)
def test_garbled_rows_cost_only_time(path, damage):
    model, launch = timing(path)
    observe(launch, "cpu0", 0.5)
    model.save()
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(f"UPDATE samples SET {damage}")
    assert not timing(path)[1].measured("cpu0")


def test_a_run_supplies_the_class_of_the_next(tandem, tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("runtime.measure.curve._STARVED_S", 1e9)  # however slow the machine, no device is retried
    command = ["run", "example:nbody", "--standin-gpu", "--explain", "--json", "--select"]
    assert "from its source" in tandem(*command, "baseline").json["explain"][0]["partition"]
    tandem(*command, "dynamic")
    assert "from its timings" in tandem(*command, "baseline").json["explain"][0]["partition"]


def test_sizes_between_two_timed_ones_are_interpolated(path):
    model, small = timing(path)
    observe(small, "cpu0", 0.1, 0.1)
    costs = model.kernel("source", (), "k")
    observe(LaunchTiming(costs, Size(16 * N, 100)), "cpu0", 25.6, 25.6, items=16 * N)
    assert LaunchTiming(costs, Size(4 * N, 100)).seconds("cpu0", 1, False) == pytest.approx(1.6, rel=0.02)


@pytest.mark.parametrize(("compiling_s", "able"), [(60, ("gpu0",)), (0, ("gpu0", "cpu0"))])
def test_a_jobs_brief_kernels_are_not_worth_a_late_compilation(tmp_path, monkeypatch, compiling_s, able):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("runtime.measure.costs._COMPILING_S", compiling_s)
    with Runtime(standin_gpu=True, devices="gpu0,cpu") as rt:
        gpu, cpu = rt.hardware
        gpu.traits, gpu.compiles_late, cpu.compiles_late = gpu.traits._replace(is_gpu=True), False, True
        assert gpu.resources  # it is open, so it is not spared
        launches = run_job(rt, load_job(ROOT / "kernels/atax.json", {"n": "64"})).launches
    assert {launch.able for _, _, launch in launches} == {able}
