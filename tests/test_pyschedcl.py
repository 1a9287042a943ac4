"""PySchedCL's formats, with specs and kernels written for these tests."""

import numpy as np
import pytest

SOURCE = """
__kernel void shift(__global float *in, __global float *out, int n, __local float *unused) {
    int i = get_global_id(0);
    if (i < n) out[i] = in[i + 3] * 0 + n;
}"""
SPEC = {
    "name": "shift",
    "src": "shift.cl",
    "workDimension": 1,
    "globalWorkSize": "[dataset]",
    "partition": 4,
    # The directions and `break` flags are wrong on purpose.
    "outputBuffers": [{"pos": 0, "type": "float", "size": "dataset", "break": 1}],
    "inputBuffers": [{"pos": 1, "type": "float", "size": "dataset*3/3", "break": 0}],
    "varArguments": [{"pos": 2, "type": "int", "value": "partition_round(dataset, size_percent)"}],
    "localArguments": [{"pos": 3, "type": "float", "size": "4"}],
}


@pytest.fixture
def spec(write):
    write("sources/shift.cl", SOURCE)
    return write("shift.json", SPEC)


def test_a_spec_runs_and_its_generated_buffer_is_grown(tandem, spec, tmp_path):
    options = ["--source-path", tmp_path / "sources", "--standin-gpu", "--out", tmp_path / "out", "--json", "--verify"]
    result = tandem("run", spec, "--set", "dataset=2048", "--select", "baseline", *options)
    assert result.status == 0 and len({row["device"] for row in result.json["history"]}) > 1
    assert "in was grown from 2048 to 2051" in result.json["notes"][0]
    np.testing.assert_array_equal(np.load(tmp_path / "out/shift_arg1.npy"), np.full(2048, 2048))


@pytest.mark.parametrize(
    "text",
    ["shift.json 0 512\nshift.json 10 256", "\ufeff# title\r\n\r\nshift.json\t0\t512\r\nshift.json,10,256\r\n\r\n"],
)
def test_a_task_list_gives_each_line_its_class_and_dataset(tandem, spec, write, tmp_path, text):
    options = ["--source-path", tmp_path / "sources", "--standin-gpu", "--select", "baseline", "--json"]
    result = tandem("run", write("list.task", text), *options)
    rows = sorted((row["task"], row["device"][:3], row["size"]) for row in result.json["history"])
    assert rows == [(0, "cpu", [512]), (1, "gpu", [256])]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nshift.json five 512", ["line 2", "class dataset"]),
        ("gone.json 1 1", ["line 1", "gone.json"]),
        ("shift.json 1 8", ["shift.cl", "--source-path"]),
        ("", ["no kernels"]),
    ],
)
def test_bad_task_lists(tandem, spec, write, text, words):
    result = tandem("run", write("list.task", text))
    assert result.status == 2 and all(word in result.err for word in ["list.task", *words])


def node(id, source=None, **rest):
    taken = {"from": {"kernel": source, "pos": 1}} if source is not None else {}
    return {
        "id": id,
        "name": "add",
        "src": "add.cl",
        "globalWorkSize": "[m]",
        "symbolicVariables": {"m": 64, "half": "m/2"},
        "macros_values": {"BY": "half + 1", "T": "float"},
        "inputBuffers": [{"pos": 0, "type": "float", "size": "m", **taken}],
        "outputBuffers": [{"pos": 1, "type": "float", "size": "m"}],
    } | rest


@pytest.fixture
def graph(write):
    write(
        "add.cl",
        "__kernel void add(__global T *a, __global T *b) { b[get_global_id(0)] = (int)a[get_global_id(0)] + BY; }",
    )
    return lambda *nodes: write("graph.json", nodes)


def test_a_graph_passes_buffers_on_whatever_its_order(tandem, graph, tmp_path):
    path = graph(node(7, 3, depends=[3]), node(0), node(3, 0, macros_values={"BY": 1, "T": "float"}))
    result = tandem("run", path, "--set", "m=128", "--standin-gpu", "--verify", "--out", tmp_path / "out")
    assert result.status == 0, result.err
    found = {file.stem: np.load(file).tolist() for file in (tmp_path / "out").iterdir()}
    assert found == {f"{index}_add_arg1": [value] * 128 for index, value in ((0, 65), (3, 66), (7, 131))}


def test_depends_orders_kernels_that_share_nothing(tandem, graph):
    path = graph(node(0, partition=0, symbolicVariables={"m": 1 << 20, "half": 1}), node(1, depends=[0], partition=10))
    for select in ("baseline", "eft", "eft"):
        rows = tandem("run", path, "--standin-gpu", "--select", select, "--json").json["history"]
        assert max(row["end_s"] for row in rows if row["task"] == 0) <= rows[-1]["start_s"] and rows[-1]["task"] == 1


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node(0), node(0)], ["spec 1", "id 0 is given twice"]),
        ([node(0, 5)], ["id 0 (add)", "id 5"]),
        ([node(0, 1), node(1, depends=[0])], ["circle"]),
        (
            [node(0), node(1, 0, inputBuffers=[{"pos": 0, "type": "int", "size": 1, "from": {"kernel": 0, "pos": 1}}])],
            ["id 1", "float32"],
        ),
        (
            [node(0), node(1, inputBuffers=[{"pos": 0, "type": "float", "size": 1, "from": {"kernel": 0, "pos": 9}}])],
            ["pos 9"],
        ),
        ([node(0, symbolicVariables={"m": "k"})], ["symbolicVariables.m", "'k'"]),
    ],
)
def test_bad_graphs(tandem, graph, nodes, words):
    result = tandem("run", graph(*nodes))
    assert result.status == 2 and all(word in result.err for word in ["graph.json", *words]), result.err
