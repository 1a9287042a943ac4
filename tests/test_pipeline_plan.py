"""The pipeline planner against brute force, and its tables."""

import itertools
import math
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import InputError
from runtime.pipeline.planner import Resource, plan

GROUPS = [("gpu", "gpu", 1), ("1b", "b", 1), ("2b", "b", 2), ("1s", "s", 1), ("2s", "s", 2)]


def stage_time(resource, first, last):
    return resource.before[first] + sum(resource.times[first : last + 1]) + resource.after[last]


def every_plan(resources, cores, first=0):
    if first == len(resources[0].times):
        yield []
    for resource, last in itertools.product(resources, range(first, len(resources[0].times))):
        if resource.cores <= cores[resource.pool]:
            left = cores | {resource.pool: cores[resource.pool] - resource.cores}
            yield from ([(resource, first, last), *rest] for rest in every_plan(resources, left, last + 1))


def is_ordered(stages, cores):
    used = [resource.pool for resource, _, _ in stages for _ in range(resource.cores)]
    return used == [pool for pool, count in cores.items() for _ in range(count)]


@st.composite
def problems(draw):
    """Small whole numbers make ties, which the variance must break."""
    layers, times = draw(st.integers(1, 6)), draw(st.sampled_from([range(4), range(1, 60), (1, 2, 9, 40, math.inf)]))

    def column(values):
        return draw(st.lists(st.sampled_from(values), min_size=layers, max_size=layers))

    costs = draw(st.sampled_from([(0,), (0, 0.5, 3)]))
    resources = [Resource(*group, column(times), column(costs), column(costs)) for group in GROUPS]
    return resources, {"gpu": draw(st.integers(0, 1)), "b": draw(st.integers(1, 3)), "s": draw(st.integers(0, 2))}


@settings(max_examples=300)
@given(problems(), st.booleans())
def test_it_finds_what_brute_force_finds(problem, ordered):
    resources, cores = problem
    plans = [each for each in every_plan(resources, cores) if not ordered or is_ordered(each, cores)]
    finite = [times for each in plans if max(times := [stage_time(*stage) for stage in each]) < math.inf]
    if not finite:
        with pytest.raises(InputError, match="no plan"):
            plan(resources, cores, ordered)
        return
    found, named = plan(resources, cores, ordered), {resource.name: resource for resource in resources}
    stages = [(named[stage.resource], stage.first, stage.last) for stage in found.stages]
    assert stages in plans and [stage.time for stage in found.stages] == [stage_time(*stage) for stage in stages]
    assert found[:2] == pytest.approx(min((max(times), statistics.pvariance(times)) for times in finite))


TABLE = "gpu,1b,2b,1s\n4,9,5,20\n4,8,4.5,20\n1,2,1,3\n"


def planned(tandem, write, text, *options):
    result = tandem("pipeline", "plan", write("table.csv", text), "--json", *options)
    return (result.json and [tuple(stage.values()) for stage in result.json["stages"]]) or result.err


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", ",,7,\r\n").replace("1s,,7", "1s,,"),
        "Latencies on the gpu, in ms\n\n" + TABLE.upper().replace("\n", "\n,,,\n"),
        TABLE.replace("gpu,1b", "GPU (ms),1b [ms]"),
        TABLE.replace(",", ";").replace(".", ","),
        "layer\t" + TABLE.replace(",", "\t").replace("\n", "\nconv 1\t", 3),
    ],
)
def test_a_table_as_people_save_it(tandem, write, text):
    assert planned(tandem, write, text) == [("gpu", 0, 0, 4), ("2b", 1, 1, 4.5), ("1s", 2, 2, 3)]


def test_the_options(tandem, write):
    assert planned(tandem, write, TABLE, "--cores", "gpu=0,s=0") == [("1b", 0, 0, 9), ("1b", 1, 2, 10)]
    assert planned(tandem, write, TABLE, "--transfer", "9") == [("gpu", 0, 2, 9)]
    assert planned(tandem, write, TABLE, "--ordered", "--resources", "s,gpu") == [("1s", 0, 0, 20), ("gpu", 1, 2, 5)]
    named = "npu,dsp,transfer\n1,5,2\n1,1,0\n9,1,\n"
    assert planned(tandem, write, named, "--resources", "NPU,dsp") == [("npu", 0, 1, 2), ("dsp", 2, 2, 1)]
    assert "name others with --resources" in planned(tandem, write, named)


@pytest.mark.parametrize(
    ("cell", "words"),
    [("-1", "negative"), ("", "missing"), ("fast", "not a number"), ("nan", "not a number"), ('"1,500"', "two ways")],
)
def test_a_bad_latency_is_refused_with_its_row_and_column(tandem, write, cell, words):
    problem = planned(tandem, write, TABLE.replace("4.5", cell))
    assert "table.csv: row 3, column 2b: " in problem and words in problem


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("gpu,1b\n", [], "from 1 to"),
        ("gpu,1b\n#N/A,9\n4,8\n", [], "row 2, column gpu"),
        ("layer,gpu,1b\nconv,4,5,9,5\n", [], "write decimals with a point"),
        ("gpu\t1b\n1,234\t900\n", [], "two ways"),
        ("layer,gpu\nsum,4\nfc,4\nTotal:,8\n", [], "row 4 looks like a total"),
        ("gpu (ms),1b (s)\n1,1\n", [], "different units"),
        ("gpu,GPU\n1,2\n", [], "two columns gpu"),
        (TABLE, ["--ordered", "--cores", "s=3"], "no plan gives each core a stage"),
        (TABLE, ["--cores", "m=2"], "no column for m"),
        ("1a,1b,1c,1d\n" + "1,1,1,1\n" * 500, ["--cores", "a=99,b=99,c=99,d=99"], "too many"),
    ],
)
def test_other_bad_tables(tandem, write, text, options, words):
    assert words in planned(tandem, write, text, *options)
