"""Loops in job files."""

import numpy as np
import pytest

SOURCE = """
__kernel void advance(__global const int *from, __global int *to, int by)
{ int i = get_global_id(0); to[i] = from[i] * 2 + by; }
__kernel void mark(__global int *to, int row) { to[row * 8 + get_global_id(0)] += row; }"""
STEP = {"name": "advance", "src": "k.cl", "global": [512], "args": ["u", "v", "i"]}


@pytest.fixture
def job(write):
    write("k.cl", SOURCE)
    buffers = {
        name: {"dtype": "int32", "shape": [512], "init": init}
        for name, init in zip("uvw", ("arange", 0, 7), strict=True)
    }
    buffers["other"] = {"dtype": "int32", "shape": [8]}
    return lambda *kernels, **rest: write(
        "job.json", {"params": {"n": 5}, "buffers": buffers, "kernels": kernels, **rest}
    )


def run(tandem, path, *options):
    result = tandem("run", path, "--standin-gpu", "--json", "--verify", "--out", path.parent / "out", *options)
    assert result.status == 0, result.err
    return result.json, {file.stem: np.load(file) for file in (path.parent / "out").iterdir()}


def stepped(*amounts):
    u = np.arange(512)
    for by in amounts:
        u = u * 2 + by
    return u


@pytest.mark.parametrize("select", ["eft", "dynamic", "lookahead"])
def test_the_index_the_swap_and_what_follows(tandem, job, select):
    loop = {"repeat": "n", "index": "i", "kernels": [STEP | {"partition": 5}], "swap": [["u", "v"]]}
    summary, found = run(tandem, job(loop, STEP | {"args": ["u", "w", 100]}), "--select", select)
    assert found.keys() == {"u", "v", "w"}
    for name, amounts in (("u", range(5)), ("v", range(4)), ("w", [*range(5), 100])):
        np.testing.assert_array_equal(found[name], stepped(*amounts))
    items = [sum(row["size"][0] for row in summary["history"] if row["task"] == task) for task in (0, 1)]
    assert items == [5 * 512, 512]


def test_nested_loops_and_saving(tandem, job):
    inner = {
        "repeat": "outer + 1",
        "index": "i",
        "kernels": [STEP],
        "swap": [["u", "v"]],
        "save": {"buffers": ["u"], "every": 2},
    }
    _, found = run(tandem, job({"repeat": 4, "index": "outer", "kernels": [inner]}, outputs=["u"]))
    amounts = [i for outer in range(4) for i in range(outer + 1)]
    assert found.keys() == {"u", "u@000002", "u@000004", "u@000006", "u@000008", "u@000010"}
    for name, array in found.items():
        np.testing.assert_array_equal(array, stepped(*amounts[: int(name.partition("@")[2] or 10)]))


def test_a_kernel_that_only_a_middle_iteration_launches_has_outputs_too(tandem, job):
    inner = {"repeat": "outer % 2", "index": "i", "kernels": [STEP]}
    _, found = run(tandem, job({"repeat": 3, "index": "outer", "kernels": [inner]}))
    np.testing.assert_array_equal(found["v"], stepped(0))


def test_three_names_rotate(tandem, job):
    _, found = run(tandem, job({"repeat": 1, "index": "i", "kernels": [STEP], "swap": [["u", "v", "w"]]}))
    assert (found["u"][3], found["v"][3], found["w"][3]) == (6, 7, 3)


def test_an_index_in_an_address_and_a_loop_of_no_turns(tandem, job):
    mark = {"name": "mark", "src": "k.cl", "global": [8], "args": ["v", "row"]}
    path = job({"repeat": 64, "index": "row", "kernels": [mark]}, {"repeat": 0, "index": "i", "kernels": [STEP]})
    for _ in range(2):  # the second time, with timings
        np.testing.assert_array_equal(run(tandem, path, "--explain")[1]["v"], np.arange(64).repeat(8))


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        ({"repeat": -1}, ["kernels[0]", "repeat"]),
        ({"repeat": "10**12"}, ["kernels[0]", "at most 10,000,000"]),
        ({"index": "n"}, ["already a param"]),
        ({"index": "j"}, ["kernels[0].kernels[0] (advance)", "no buffer or param 'i'"]),
        ({"swap": [["u", "x"]]}, ["swap", "no buffer 'x'"]),
        ({"swap": [["u", "other"]]}, ["swap", "differ"]),
        ({"swap": [["u", "v"], ["v", "w"]]}, ["swap", "twice"]),
        ({"save": {"buffers": ["u"], "every": 0}}, ["save.every"]),
        ({"swop": []}, ["unknown key", "swop"]),
        ({"kernels": [STEP | {"global": ["510 + i"]}]}, ["at i=4", "out of bounds"]),
    ],
)
def test_bad_loops_are_refused_before_anything_runs(tandem, job, loop, words):
    result = tandem("run", job({"repeat": 5, "index": "i", "kernels": [STEP]} | loop))
    assert result.status == 2 and all(word in result.err for word in ["job.json", *words]), result.err


def test_images_in_a_job_with_swaps_and_saves(tandem, write, tmp_path):
    write(
        "k.cl",
        """__kernel void k(__read_only image2d_t image, __global float *out) {
            int x = get_global_id(0), y = get_global_id(1);
            out[y * 4 + x] = read_imagef(image, (int2)(x, y)).x + 1;
        }""",
    )
    buffers = {name: {"dtype": "float", "shape": [3, 4], "init": "arange"} for name in "ab"}
    entry = {"name": "k", "src": "k.cl", "global": [4, 3], "args": ["a", "b"]}
    loop = {"repeat": 3, "swap": [["a", "b"]], "save": {"buffers": ["a"], "every": 2}, "kernels": [entry]}
    path = write("job.json", {"buffers": buffers, "kernels": [loop, entry]})
    assert tandem("run", path, "--verify", "--out", tmp_path / "out").status == 0
    for name, added in (("a@000002", 2), ("a", 3), ("b", 4)):
        assert (np.load(tmp_path / f"out/{name}.npy").ravel() == np.arange(12) + added).all()
