"""A buffer's file in each format, slips in a job's text, and tables in each notation."""

import math

import numpy as np
import pytest

from runtime import InputError
from runtime.job import load_job
from runtime.serve.arrivals import read_trace
from runtime.sheets import read_sheet

X = np.arange(12, dtype=np.float32).reshape(3, 4)
RAW = {"dtype": "float32", "shape": [3, 4]}


@pytest.fixture
def job(write):
    write("k.cl", "__kernel void k(__global float *x, float a) { x[get_global_id(0)] += a; }")

    def job(x=RAW, a=1, defines=None, **more):
        kernel = {"name": "k", "src": "k.cl", "global": 12, "args": ["x", a], "defines": defines or {}}
        return write("job.json", {"buffers": {"x": x}, "kernels": [kernel], **more})

    return job


@pytest.mark.parametrize(
    ("name", "save", "keys"),
    [
        ("x.npz", lambda file: np.savez(file, any_name=X), {}),
        ("x.NPZ", lambda file: np.savez_compressed(file, np.asfortranarray(X.astype(">f4"))), RAW),
        ("x.bin", X.tofile, RAW),
        ("x", X.tofile, RAW),
        ("x.txt", lambda file: np.save(file, X), {}),
    ],
)
def test_each_format_gives_its_array(tandem, job, tmp_path, name, save, keys):
    with (tmp_path / name).open("wb") as file:
        save(file)
    before = (tmp_path / name).read_bytes()
    assert tandem("run", job({"file": name, **keys}), "--out", tmp_path / "out", "--verify").status == 0
    assert np.array_equal(np.load(tmp_path / "out/x.npy"), X + 1) and (tmp_path / name).read_bytes() == before


def damaged_inside(file):
    np.savez(file, np.ones(10**4, "f"))
    file.seek(20_000)
    file.write(b"damage")


@pytest.mark.parametrize(
    ("name", "save", "keys", "words"),
    [
        ("x.npz", lambda file: np.savez(file, a=X, b=X), {}, "has 2 (a, b); save each"),
        ("x.npz", lambda file: np.savez(file, np.array([{}])), {}, "Python objects"),
        ("x.npz", lambda file: np.savez(file, X), {"shape": 12}, "holds float32 of shape [3, 4]"),
        ("x.npz", X.tofile, RAW, "not a complete .npz"),
        ("x.npz", damaged_inside, {}, "not a complete .npz"),
        ("x.npy", X.tofile, RAW, "not a complete .npy"),
        ("x.bin", X.tofile, {"dtype": "float32"}, "give its `dtype` and `shape`"),
        ("x.bin", X.astype("f8").tofile, RAW, "has 96 bytes, but raw float32 of shape [3, 4] takes 48"),
        ("x.csv", lambda file: file.write(b"1.0\n" * 12), RAW, "numpy.loadtxt"),  # as long as the raw bytes
        ("x.png", X.tofile, {}, "is an image"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tandem, job, tmp_path, name, save, keys, words):
    with (tmp_path / name).open("wb") as file:
        save(file)
    result = tandem("run", job({"file": name, **keys}))
    assert result.status == 2 and name in result.err and words in result.err, result.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("// mine\n{}", "line 1, .*no comments"),
        ('{"a": 1,\n /* b */ "b": 2}', "line 2, .*no comments"),
        ('{"a": 1 # b\n}', "no comments"),
        ('{"a": [1, ]}', "comma may not follow"),
        ('{"a": 1,\n}', "comma may not follow"),
        ("{'a': 1}", "double quotes"),
        ('{"a": True}', "write true"),
        ('{"src": "my\\kernel.cl"}', "backslash"),
        ("kernels:\n- name: k", "YAML"),
        ('{"a": "//" 1}', "Expecting ',' delimiter"),
    ],
)
def test_a_slip_in_json_is_named(write, text, words):
    with pytest.raises(InputError, match=f"job.json: .*{words}"):
        load_job(write("job.json", text))


@pytest.mark.parametrize(
    ("given", "params", "value"),
    [
        ("pi", {}, math.pi),
        ("pi", {"pi": 3}, 3),
        ("sin(pi / 6) + cos(0)", {}, 1.5),
        ("log(exp(t))", {"t": "2 * pi"}, math.tau),
    ],
)
def test_functions_and_pi(job, given, params, value):
    loaded = load_job(job(RAW | {"init": given}, given, params=params))
    assert [loaded.steps[0].args[1], float(loaded.buffers["x"].contents.first)] == pytest.approx([value, value])


@pytest.mark.parametrize("name", ["tanh", "math.sin", "Add"])
def test_an_unknown_function_is_named(job, name):
    with pytest.raises(
        InputError, match=rf"args\[1\]: there is no function '{name}' \(the functions are: abs, ceil, cos"
    ):
        load_job(job(a=f"1 + {name}(2)"))


def test_a_define_leaves_the_kernels_own_functions_to_the_compiler(job):
    defines = {"A": "exp(n)", "B": "n * pi", "C": "n * 2"}
    assert load_job(job(defines=defines, params={"n": 2})).steps[0].defines == defines | {"C": 4}
    assert load_job(job(defines=defines, params={"n": 2, "pi": 3})).steps[0].defines["B"] == 6


def numbers(write, cells):
    _, rows = read_sheet(write("t.csv", "a;b\n" + "".join(f"{cell};x\n" for cell in cells)), "ab".count, "a")
    return [row.number("a") for row in rows]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "1.200,5", "1.300"], [1.5, 1200.5, 1300]),
        (["1.5", "1,200.5", "1,300"], [1.5, 1200.5, 1300]),
        (["1.200.000", "1.300"], [1200000, 1300]),
        (["1,5", "1\u00a0200,5", "1 300"], [1.5, 1200.5, 1300]),
        (["1'200.5"], [1200.5]),
        (["1.300", "2"], [1.3, 2]),
        (["1,300", "2,5"], [1.3, 2.5]),
    ],
)
def test_numbers_in_each_notation(write, cells, values):
    assert numbers(write, cells) == values


@pytest.mark.parametrize("cells", [["1,300", "2"], ["1,5", "1.300"], ["1.200,5", "2.5"], ["1,300", "2.5"]])
def test_a_doubtful_notation_is_refused(write, cells):
    with pytest.raises(InputError, match=f"row 2, column a: '{cells[0]}'.*write decimals with a point"):
        numbers(write, cells)


@pytest.mark.parametrize("header", ["Time Ms,Target S", "time in ms,target-s", "Time / ms,Target [s]"])
def test_headers_in_words(write, header):
    assert read_trace(write("t.csv", f"{header}\n0,1\n500,2\n"), ["a"]) == [(0, 0, 1), (0.5, 0, 2)]
