"""Discovery, with the machine's own drivers and with made-up ones."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from runtime import cache
from runtime.devices import discovery


def test_the_cpu_counts_once(tandem):
    listed = tandem("devices", "--json").json
    assert [device["id"] for device in listed["devices"] if device["kind"] == "cpu"] == ["cpu0"]
    assert all(entry["reason"] for entry in listed["left_out"])
    assert "stand-in GPU" in tandem("devices", "--standin-gpu").out


def test_with_no_driver_the_error_says_how_to_install_one(tandem, monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", list)
    result = tandem("run", "example:saxpy")
    assert result.status == 1 and "pip install intel-opencl-rt" in result.err


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    def platform(name, version, *devices):
        made = SimpleNamespace(name=name, version=version)
        listed = [
            SimpleNamespace(platform=made, driver_version=version, name=n, type=t, address=a) for n, t, a in devices
        ]
        made.get_devices = lambda: listed
        return made

    cpu, gpu = ("cpu", cl.device_type.CPU, b""), cl.device_type.GPU
    platforms = [
        platform("Portable", "3.0", cpu),
        platform("Portable", "5.0", cpu, ("twin", gpu, b"1")),
        platform("Vendor", "1.0", cpu, ("twin", gpu, b"1"), ("twin", gpu, b"2")),
    ]
    tested = []

    def test(handle):
        tested.append(handle)
        return discovery.Verdict("it is broken" if (handle.platform.name, handle.name) == ("Vendor", "cpu") else "")

    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    monkeypatch.setattr(discovery, "_address", lambda handle: handle.address)
    monkeypatch.setattr(discovery, "_test", test)
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TANDEM_CPU_DRIVER", raising=False)
    return tested


def test_each_physical_device_gets_its_best_working_driver(made_up):
    found = discovery.discover()
    used = [(each.kind, each.driver) for each in found if not each.left_out]
    assert used == [("cpu", "Portable 5.0"), ("gpu", "Vendor 1.0"), ("gpu", "Vendor 1.0")]
    assert [each.left_out[:12] for each in found if each.left_out] == ["it is broken", "the same har", "the same har"]


def test_verdicts_are_remembered(made_up):
    discovery.discover()
    made_up.clear()
    discovery.discover()
    assert not made_up
    discovery.discover(retest=True)
    assert made_up


def test_a_damaged_or_unwritable_cache_is_only_a_miss(monkeypatch, tmp_path):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    cache.store("things", "key", 1234)
    assert cache.load("things", "key", int) == 1234
    (path,) = (tmp_path / "things").iterdir()
    path.write_bytes(path.read_bytes().replace(b"1234", b"1235"))
    assert cache.load("things", "key", int) is None
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(path))
    cache.store("things", "key", 1)
    assert cache.load("things", "key", int) is None
