"""Has a Runtime rewrite kernels at once, and keep every variant that gives the right bits, however slow."""

import time

import pytest

from runtime.execute import subjects
from runtime.tune import rewriting, trials


@pytest.fixture
def eager(monkeypatch, tmp_path):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(subjects, "_WORTH_REWRITING_S", 0)
    monkeypatch.setattr(subjects, "_LEAST_HEAT", 0)
    monkeypatch.setattr(subjects, "_SLOWER", 1e9)
    monkeypatch.setattr(trials, "MARGIN", -2)
    monkeypatch.setattr(trials, "_CLEARLY", 0)
    monkeypatch.setattr(rewriting, "_MOST_TRIALS", 1)


def settle(rt, launches):
    """They are made several times over. Returns how many."""
    own = rt.session.rewriter
    own.hurry()
    for turn in range(1, 10_000):
        launches()
        rt.session.locked(own.look, 0.1)
        rt.wait()
        while own.is_working:
            time.sleep(0.002)
        if turn > 7 and own.is_settled:
            return turn
    raise AssertionError("it does not settle")
