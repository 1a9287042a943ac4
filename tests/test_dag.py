"""PySchedCL's `dag.graph` files, and specs whose variables come from outside."""

import numpy as np
import pytest

SOURCE = """
__kernel void fill(__global int *y, int v) { y[get_global_id(0)] = v + STEP * get_local_size(0); }
__kernel void add(__global const int *a, __global const int *b, __global int *y) {
    y[get_global_id(0)] = a[get_global_id(0)] + b[get_global_id(0)];
}"""
GRAPH = """2 add.json {"rows":8,"partition":0}
0 fill.json {"rows":8,"v":1,"v":5,"step":0,"partition":10}
1 fill.json {'rows': 8, 'v': 100, 'step': 1, 'localWorkSize': 4}
---
0 0->2 0
1 0 -> 2 1
---
"""


@pytest.fixture(autouse=True)
def specs(write):
    def buffers(*positions):
        return [{"pos": pos, "type": "int", "size": "rows"} for pos in positions]

    common = {"src": "both.cl", "workDimension": 1, "globalWorkSize": "[rows]", "id": 1}
    fill = {"outputBuffers": buffers(0), "varArguments": [{"pos": 1, "type": "int", "value": "v"}]}
    add = {"inputBuffers": buffers(0, 1), "outputBuffers": buffers(2), "macros_values": {"STEP": 0}}
    write("database/kernels/both.cl", SOURCE)
    write("database/info/fill.json", common | fill | {"name": "fill", "macros_values": {"STEP": "step"}})
    write("database/info/add.json", common | add | {"name": "add"})


@pytest.mark.parametrize(
    ("text", "options", "sums"),
    [
        (GRAPH, [], [109] * 8),
        ("\ufeff# mine\r\n\r\n" + GRAPH.replace("\n", " \r\n")[:-6], [], [109] * 8),
        (GRAPH, ["--set", "rows=16", "--set", "v=2"], [8] * 16),
    ],
)
def test_a_dag_runs(tandem, write, tmp_path, text, options, sums):
    result = tandem("run", write("dag_info/mine/dag.graph", text), "--out", tmp_path / "out", *options)
    assert result.status == 0, result.err
    assert np.load(tmp_path / "out/2_add_arg2.npy").tolist() == sums


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("2 add", "add", "line 1: 'add.json"),
        ("2 add", "1 add", "line 3: id 1 is given twice"),
        ("add.json", "gone.json", "line 1: there is no file gone.json"),
        ('"v":5', '"v":print(1)', "is not variables and their values"),
        ('"partition":0', '"partition":-1', "line 1: partition"),
        ("---\n0", "0", "line 4: a line of --- must come between"),
        ("0 0->2 0", "0->2", "line 5: '0->2' is not `id pos->id pos`"),
        ("0 0->2 0", "7 0->2 0", "line 5: no kernel has id 7"),
        ("0 0->2 0", "0 1->2 0", "line 5: id 0 (fill) has no buffer at pos 1"),
        ("0 0->2 0", "2 2->1 0", "circle"),
        ("1\n---\n", "1\n---\n1 0->2 0", "line 8: nothing may follow"),
        ('{"rows":8,"partition":0}', "", "id 2 (add): the argument at pos 0: 'rows' is not a param"),
    ],
)
def test_a_bad_dag_names_the_place(tandem, write, old, new, words):
    result = tandem("run", write("dag_info/mine/dag.graph", GRAPH.replace(old, new)))
    assert result.status == 2 and "dag.graph" in result.err and words in result.err, result.err


@pytest.mark.parametrize(("name", "output"), [("info/fill.json", "fill_arg0"), ("info/one.task", "0_fill_arg0")])
def test_set_supplies_undeclared_variables(tandem, write, tmp_path, name, output):
    write("database/info/one.task", "fill.json 0 64")
    run = ["run", tmp_path / "database" / name, "--out", tmp_path / "out"]
    assert "--set NAME=VALUE" in tandem(*run).err
    assert "row: there is no such param" in (err := tandem(*run, "--set", "row=3").err) and "rows, step, v" in err
    assert tandem(*run, "--set", "rows=3", "--set", "v=7", "--set", "step=0").status == 0
    assert np.load(tmp_path / f"out/{output}.npy").tolist() == [7, 7, 7]
