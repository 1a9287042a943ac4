"""Job files through the command line."""

import copy
import json

import numpy as np
import pytest

from runtime.errors import InputError
from runtime.job.expressions import evaluate
from tests.conftest import ROOT

JOB = {
    "params": {"n": 1024},
    "buffers": {
        "x": {"dtype": "float32", "shape": ["n"], "init": "random"},
        "y": {"file": "y.npy"},
        "partial": {"dtype": "float32", "shape": ["n // 256"]},
    },
    "kernels": [
        {"name": "saxpy", "src": "saxpy.cl", "global": ["n"], "args": ["x", "y", 2.0, "n"], "partition": 7},
        {
            "name": "block_sum",
            "src": "sum.cl",
            "global": ["n"],
            "local": [256],
            "args": {"x": "y", "n": "n", "sums": "partial", "scratch": {"local_bytes": 1024}},
        },
    ],
}


@pytest.fixture
def job(write, tmp_path):
    """Writes JOB with some values replaced, each named by its path."""
    write("saxpy.cl", (ROOT / "kernels/saxpy.cl").read_text())
    write("sum.cl", (ROOT / "kernels/reduction.cl").read_text())
    np.save(tmp_path / "y.npy", np.arange(1024, dtype=np.float32))

    def make(changes=()):
        document = copy.deepcopy(JOB)
        for path, value in dict(changes).items():
            *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
            target = document
            for key in parents:
                target = target[key]
            target[last] = value
        return write("job.json", document)

    return make


def outputs(tandem, path, *options):
    folder = path.parent / "out"
    result = tandem("run", path, "--out", folder, *options)
    assert result.status == 0, result.err
    return {file.stem: np.load(file) for file in folder.iterdir()}


def test_outputs_default_to_the_written_buffers_and_inputs_stay(tandem, job, tmp_path):
    before = (tmp_path / "y.npy").read_bytes()
    found = outputs(tandem, job({"buffers.x.init": 3}), "--standin-gpu")
    assert found.keys() == {"y", "partial"}
    np.testing.assert_array_equal(found["y"], np.arange(1024) + 6)
    np.testing.assert_array_equal(found["partial"], found["y"].reshape(4, 256).sum(axis=1))
    assert (tmp_path / "y.npy").read_bytes() == before


def test_out_never_overwrites_an_input(tandem, job, tmp_path):
    result = tandem("run", job(), "--out", tmp_path)
    assert result.status == 2 and "input file" in result.err


def test_random_buffers_follow_the_seed(tandem, job):
    a, b, c = (outputs(tandem, job({"outputs": ["x"]}), "--seed", seed)["x"] for seed in (1, 1, 2))
    assert (a == b).all() and (a != c).any() and 0 <= a.min() < a.max() < 1


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ("ones", [1] * 4),
        ("arange", [0, 1, 2, 3]),
        ({"arange": [5, "n"]}, [5, 1029, 2053, 3077]),
        ([4, "n / 2", 2, 1], [4, 512, 2, 1]),
        ({"arange": [1, -1]}, [1, 0, -1, -2]),
        ({"random": [7, 8]}, [7] * 4),
    ],
)
def test_inits(tandem, job, init, expected):
    path = job({"buffers.z": {"dtype": "int", "shape": [2, 2], "init": init}, "outputs": ["z"]})
    found = outputs(tandem, path)["z"]
    assert found.dtype == np.int32 and found.ravel().tolist() == expected


def test_files_as_editors_and_other_machines_save_them(tandem, job, write, tmp_path):
    clean = outputs(tandem, job())
    np.save(tmp_path / "y.npy", np.asfortranarray(np.arange(1024, dtype=">f4").reshape(32, 32)))
    path = write("job.json", "\ufeff" + json.dumps(JOB, indent=1).replace("\n", "\r\n"))
    np.testing.assert_array_equal(outputs(tandem, path)["y"].ravel(), clean["y"])


def test_defines_offsets_and_set(tandem, write):
    write("k.cl", "__kernel void k(__global T *o, int2 v) { o[get_global_id(0)] = SIZE + v.y; }")
    kernel = {
        "name": "k",
        "src": "k.cl",
        "global": 2,
        "offset": ["n"],
        "args": ["o", [0, "n"]],
        "defines": {"T": "unsigned short", "SIZE": "n * 10"},
    }
    path = write("j.json", {"params": {"n": 9}, "buffers": {"o": {"dtype": "uint16", "shape": 4}}, "kernels": [kernel]})
    assert outputs(tandem, path, "--set", "n=1")["o"].tolist() == [0, 11, 11, 0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kernal": []}, ["unknown key", "kernal"]),
        ({"version": 2}, ["version 2"]),
        ({"kernels": []}, ["kernels"]),
        ({"kernels.1.locale": [4]}, ["kernels[1] (block_sum)", "locale"]),
        ({"kernels.0.args.1": "z"}, ["kernels[0]", "args[1]", "no buffer or param 'z'"]),
        ({"kernels.0.args.2": None}, ["args[2]", "null is not a number"]),
        ({"kernels.0.args": ["x", "y"]}, ["kernels[0]", "4 arguments"]),
        ({"kernels.0.args.3": 2.5}, ["argument 3 (n)", "integer"]),
        ({"kernels.0.args.0": 1}, ["argument 0 (x)", "buffer"]),
        ({"kernels.1.args.extra": 1}, ["kernels[1]", "no parameter extra"]),
        ({"kernels.1.args.scratch": {"local_bytes": "2**30"}}, ["kernels[1]", "local memory"]),
        ({"kernels.1.local": [100]}, ["kernels[1]", "does not divide"]),
        ({"kernels.0.global": ["n / 3"]}, ["global", "not a whole number"]),
        ({"kernels.0.global": ["m"]}, ["global", "'m' is not a param"]),
        ({"kernels.0.src": "gone.cl"}, ["kernels[0]", "gone.cl"]),
        ({"kernels.0.name": "daxpy"}, ["no kernel daxpy"]),
        ({"kernels.0.partition": 11}, ["kernels[0]", "0 to 10"]),
        ({"kernels.0.device": "gpu7"}, ["kernels[0]", "gpu7"]),
        ({"kernels.1.defines": {"lane": "1 +"}}, ["kernels[1]", "sum.cl:4"]),
        ({"kernels.1.options": "-no-such-option"}, ["kernels[1]", "does not build"]),
        ({"buffers.partial.shape": [3]}, ["kernels[1]", "sum.cl:12", "sums[3]"]),
        ({"buffers.x.dtype": "float64"}, ["points to float", "float64"]),
        ({"buffers.x.dtype": "object"}, ["buffers.x", "dtype"]),
        ({"buffers.x.init": "randon"}, ["buffers.x", "randon"]),
        ({"buffers.z": {"dtype": "uint8", "shape": 2, "init": 300}}, ["buffers.z", "do not fit"]),
        ({"buffers.x.shape": ["2**50"]}, ["bytes", "free"]),
        ({"buffers.y.file": "gone.npy"}, ["buffers.y", "gone.npy"]),
        ({"buffers.y.file": "saxpy.cl"}, ["buffers.y", "neither .npy nor .npz"]),
        ({"buffers.y.shape": [5]}, ["buffers.y", "[1024]"]),
        ({"buffers.a/b": {"dtype": "int", "shape": 1}}, ["buffer's name"]),
        ({"params.n": "9**9**9"}, ["params.n", "too large"]),
        ({"buffers.z": {"dtype": "uint8", "shape": 400, "init": "arange"}}, ["buffers.z", "do not fit"]),
        ({"buffers.z": {"dtype": "int", "shape": [0, "2**70"]}}, ["buffers.z", "limits"]),
        ({"kernels.0.options": "-cl-std=1.2"}, ["kernels[0]", "does not build"]),
        ({"kernels.0.src": "__kernel " * 99}, ["kernels[0]", "no file"]),
        ({"params.n": [1]}, ["params.n", "not a number"]),
        ({"outputs": ["w"]}, ["outputs", "'w'"]),
    ],
)
def test_bad_input_names_the_place_and_the_cause(tandem, job, changes, words):
    result = tandem("run", job(changes), "--json")
    assert (result.status, result.out) == (2, "")
    assert all(word in result.err for word in ["job.json", *words]), result.err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{\n "kernels": [,]}', "line 2, column 14"),
        ('{"params": {}, "params": {}}', "twice"),
        ("[]", "object"),
        ("{}".encode("utf-16"), "UTF-8"),
        ("[" * 10**5, "nested"),
    ],
    ids=["broken", "repeated key", "list", "utf-16", "deep"],
)
def test_bad_json(tandem, write, content, words):
    result = tandem("run", write("job.json", content))
    assert result.status == 2 and "job.json" in result.err and words in result.err


@pytest.mark.parametrize(
    ("text", "value"),
    [("n / 2", 5), ("n / 4", 2.5), ("-n % 3 + 2**3", 10), ("round_up(n, 8)", 16), ("max(1, ceil(n / 3)) << 1", 8)],
)
def test_expressions(text, value):
    result = evaluate(text, {"n": 10})
    assert result == value and type(result) is type(value)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "n.real",
        "1 +",
        "1 / 0",
        "'a' * 9",
        "1 << 10**30",
        "(" * 400,
        "[1, 2]",
        "Add(1, 2)",
        "(-1) ** 0.5",
    ],
)
def test_what_is_not_arithmetic_is_refused(text):
    with pytest.raises(InputError):
        evaluate(text, {"n": 10})
