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
