import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests import checking
from tests.checking import both_ways, invariants  # noqa: F401 - fixtures
from tests.rewriting import eager  # noqa: F401

checking.install()
ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ.setdefault("TANDEM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def rt(private_cache):
    """A CPU and a GPU with memory of its own: the real one where there is one."""
    from runtime import Runtime

    with Runtime() as plain:
        has_gpu = any(device.kind == "gpu" for device in plain.devices)
    with Runtime("lookahead", standin_gpu=not has_gpu) as runtime:
        yield runtime


@pytest.fixture
def tandem(capfd):
    """Runs the command line in this process."""
    from runtime.cli import main

    def run(*argv):
        capfd.readouterr()
        try:
            status = main([str(arg) for arg in argv])
        except SystemExit as stop:
            status = stop.code
        out, err = capfd.readouterr()
        summary = json.loads(out) if "--json" in argv and out else None
        return SimpleNamespace(status=status, out=out, err=err, json=summary)

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write
