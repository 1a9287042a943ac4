"""`tandem init`, and the schema of job files."""

import json
import shutil

import jsonschema
import pytest

from tests.conftest import ROOT

SCHEMA = json.loads((ROOT / "docs/job.schema.json").read_text())


def test_the_published_schema_is_current(tandem):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert json.loads(tandem("schema").out) == SCHEMA


def test_the_schema_takes_the_bundled_jobs():
    for path in (ROOT / "kernels.json", *ROOT.glob("kernels/*.json")):
        jsonschema.validate(json.loads(path.read_text()) | {"$schema": "job.schema.json"}, SCHEMA)


@pytest.mark.parametrize(
    "change",
    [
        {"kernels": []},
        {"version": 2},
        {"buffers": {"x": {"size": 3}}},
        {"buffers": {"x": {"dtype": "unit8", "shape": 3}}},
        {"buffers": {"x": {"dtype": "uint8"}}},
        {"params": {"n": [1]}},
        {"kernels": [{"repeat": 2, "kernels": [{"name": "k", "src": "k.cl", "args": []}]}]},
    ],
)
def test_the_schema_and_the_reader_refuse_alike(tandem, write, change):
    write("k.cl", "__kernel void k() {}")
    job = {"kernels": [{"name": "k", "src": "k.cl", "global": 1, "args": []}]}
    assert jsonschema.Draft202012Validator(SCHEMA).is_valid(job) and tandem("run", write("j.json", job)).status == 0
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(job | change)
    assert tandem("run", write("j.json", job | change)).status == 2


@pytest.mark.parametrize("name", ["saxpy", "matmul", "atax", "stencil", "reduction", "spmv", "histogram", "nbody"])
def test_a_bundled_source_gets_a_job_that_runs(tandem, tmp_path, name):
    source = shutil.copy(ROOT / f"kernels/{name}.cl", tmp_path)
    assert tandem("init", source).status == 0
    jsonschema.validate(json.loads((job := tmp_path / f"{name}.json").read_text()), SCHEMA)
    assert tandem("run", job, "--verify", "--json").json["verified"]


def test_every_kind_of_parameter(tandem, write, tmp_path):
    write("my headers/pair.h", "typedef struct { int count; float2 scale; } Pair;")
    source = """#include <pair.h>
    __kernel void every(__global const float4 *n, __global Pair *pairs, Pair p, __local int *scratch,
                      double d, int width) {
        int i = get_global_id(1) * width + get_global_id(0);
        scratch[get_local_id(0)] = BIAS;
        pairs[i].scale = n[i].xy * p.scale;
    }
    __kernel void picture(read_only image2d_t in, sampler_t s, __global float *out) {
        out[get_global_id(0)] = read_imagef(in, s, (int2)(get_global_id(0), 0)).x;
    }"""
    path, job = write("my kernels/k.cl", source), tmp_path / "jobs/first.json"
    assert "pair.h" in tandem("init", path).err
    assert tandem("init", path, "-D", "BIAS=2", "-I", tmp_path / "my headers", "-o", job).status == 0
    assert json.loads(job.read_text())["buffers"]["n_"] == {
        "dtype": "float32",
        "shape": ["n", "n", 4],
        "init": "random",
    }
    assert tandem("run", job, "--set", "n=64").status == 0


def test_halos_and_clamps(tandem, write):
    source = """__kernel void k(__global const int *taps, __global const uchar4 *image, __global int *out, int n) {
        int i = get_global_id(0);
        out[i] = taps[i] + taps[i + 4] + image[min(i + 1, n - 1)].x;
    }"""
    path = write("k.cl", source)
    assert "zeros" not in tandem("init", path).out
    buffers = json.loads(path.with_suffix(".json").read_text())["buffers"]
    assert [(each["shape"], "init" in each) for each in buffers.values()] == [(["n + 4"], 1), (["n", 4], 1), (["n"], 0)]


def test_nothing_is_overwritten(tandem, write):
    job, result = write("k.json", "mine"), tandem("init", write("k.cl", "__kernel void k() {}"))
    assert result.status == 2 and "exists already" in result.err and job.read_text() == "mine"


def test_vectors_of_three_and_complex_values(tandem, write):
    path = write(
        "k.cl",
        """#include <pyopencl-complex.h>
        __kernel void k(__global const float3 *x, __global cfloat_t *z, cfloat_t w) {
            int i = get_global_id(0);
            z[i] = cfloat_mulr(w, x[2 * i].x + x[2 * i + 2].z);
        }""",
    )
    assert tandem("init", path).status == 0
    assert tandem("run", path.with_suffix(".json"), "--verify", "--json").json["verified"]
