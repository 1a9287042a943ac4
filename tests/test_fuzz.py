"""Whatever the readers are given, they answer or raise an InputError."""

import contextlib
import copy
import json
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runtime import InputError
from runtime.job import load_job
from runtime.job.expressions import MAX_BITS, evaluate
from runtime.pipeline.latencies import read_latencies
from runtime.pipeline.planner import plan
from runtime.serve.arrivals import read_trace
from tests import generate

fuzz = settings(max_examples=200 * generate.ROUNDS)
ODD = ["\0", "\ufeff", "\r", "\n", "\t", " ", '"', "é", "٣", "²", "1e999", "nan", "-", "9" * 30, "0", "1", "0.5", "/"]


def soup(*words):
    return st.lists(st.sampled_from([*words, *ODD]), max_size=25).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "k.cl").write_text("")
    buffers = [{"pos": 0, "type": "float", "size": "dataset ** 2"}]
    (folder / "k.json").write_text(json.dumps(SPEC | {"ioBuffers": buffers}))
    return folder


def saved(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


atoms = st.sampled_from(["n", "x", "0", "1", "-1", "2", "9", "0.5", "1e308", "2**127", "True", "1j", "''", "[n]"])
expressions = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+ - * / // % ** << >> @ < and".split()), inner),  # noqa: SIM905
        st.builds(
            "{}({})".format,
            st.sampled_from(["min", "max", "int", "float", "ceil", "sqrt", "log2", "round_up", "abs", "eval", "Pow"]),
            st.lists(inner, max_size=3).map(", ".join),
        ),
    ),
)


@fuzz
@given(expressions | soup("n", "(", ")", "**", ".", "__class__", ",", "lambda:", "\\", "f'{"))
@example("9**9**9")
@example("(" * 250 + "1" + ")" * 249)
@example("-" * 499 + "1")
def test_expressions(text):
    with contextlib.suppress(InputError):
        value = evaluate(text, {"n": 7, "x": -2.5})
        assert isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= MAX_BITS)


@fuzz
@given(st.lists(soup("k.json", "k.json 5 ", "k.cl", "..", ",", ";", "#", "16"), max_size=3).map("\n".join))
def test_task_lists(folder, text):
    try:
        assert load_job(saved(folder, "list.task", text)).steps
    except InputError as error:
        assert "list.task" in str(error)


cells = st.sampled_from(["", "1", "2.5", "3,5", "1,000", "a", *ODD])
headers = st.sampled_from(["gpu", "1b", "2b", "0s", "99999999999b", "transfer", "time_s", "job", "target_ms", ""])
tables = st.builds(
    lambda separator, header, rows: "\n".join(separator.join(row) for row in (header, *rows)),
    st.sampled_from(",;\t|"),
    st.lists(headers, min_size=1, max_size=4, unique=True),
    st.lists(st.lists(cells, max_size=4), max_size=4),
)


@fuzz
@given(tables | soup("gpu", "1b", ",", ";", "time_s", "job"))
def test_tables(folder, text):
    path = saved(folder, "table.csv", text)
    with contextlib.suppress(InputError):
        resources, cores, _ = read_latencies(path, [], {}, 0)
        assert 0 <= plan(resources, cores)[0] < math.inf
    with contextlib.suppress(InputError):
        assert read_trace(path, ["a"])


SPEC = {"name": "k", "src": "k.cl", "globalWorkSize": "[dataset]", "varArguments": []}
STEP = {"name": "k", "src": "k.cl", "global": ["n"], "args": ["x", "i", [1], {"local_bytes": 4}], "tune": {"T": [1]}}
JOB = {
    "params": {"n": 4},
    "buffers": {"x": {"dtype": "int", "shape": ["n"], "init": {"random": [0, 3]}, "tolerance": {"rtol": 0.1}}},
    "kernels": [{"repeat": 2, "index": "i", "kernels": [STEP | {"coarsen": 2, "defines": {"D": "n"}}]}],
    "outputs": ["x"],
}
GRAPH = [SPEC | {"id": 0, "ioBuffers": [{"pos": 0, "type": "int", "size": 4}]}, SPEC | {"depends": [0]}]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | expressions | soup("n"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*STEP, "repeat", "arange"]), inner),
    max_leaves=4,
)


def places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ():
        yield holder, key
        yield from places(holder[key])


@fuzz
@given(st.sampled_from([JOB, GRAPH]), st.integers(0, 1000), values)
def test_jobs_with_one_value_changed(folder, document, place, value):
    found = list(places(document := copy.deepcopy(document)))
    holder, key = found[place % len(found)]
    holder[key] = value
    try:
        assert load_job(saved(folder, "job.json", json.dumps(document))).steps
    except InputError as error:
        assert "job.json" in str(error)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("job.json", json.dumps({"kernels": [{"repeat": 1, "kernels": [0] * 100_000}]}), "100,001 entries"),
        ("job.json", '{"kernels": ' + "[" * 200 + "]" * 200 + "}", "nest at most 80"),
        ("job.json", "[" * 10**5, "nested too deeply"),
        ("list.task", "k.json 5 4\n" * 100_001, "100,001 lines"),
    ],
    ids=["entries", "nesting", "brackets", "lines"],
)
def test_limits(folder, name, text, words):
    with pytest.raises(InputError, match=words):
        load_job(saved(folder, name, text))
