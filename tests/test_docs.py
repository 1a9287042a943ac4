"""The examples in the docs, run as they stand."""

import re
import shutil

import pytest

from tests.conftest import ROOT


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_selector(tandem, write):
    path = write("by_size.py", example("docs/selectors.md", "python"))
    summary = tandem("run", ROOT / "kernels.json", "--select", f"{path}:by_size", "--standin-gpu", "--json").json
    kinds = {row["kernel"]: row["device"][:3] for row in summary["history"]}
    assert (len(kinds), kinds["saxpy"], kinds["atax_rows"]) == (13, "gpu", "cpu")


def test_the_job(tandem, write, tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    assert tandem("run", write("job.json", example("docs/jobs.md", "json")), "--verify", "--json").json["verified"]


@pytest.mark.parametrize(("page", "value"), [("docs/python.md", 5), ("README.md", 3), ("docs/deadlines.md", 5)])
def test_the_python(page, value, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(example(page, "python"), names := {})
    assert set(names["y"]) == {value}


def test_the_table(tandem, write):
    summary = tandem("pipeline", "plan", write("table.csv", example("docs/pipelines.md", "csv")), "--json").json
    assert summary["bottleneck"] == 4.5


def test_the_pipeline(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(example("docs/pipelines.md", "python"), names := {})
    assert len(names["labels"]) == 20
