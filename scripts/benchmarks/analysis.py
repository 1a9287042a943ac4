"""What reading a source costs, beside building it; and what planning a launch costs."""

import os
import statistics
import timeit
import uuid
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.plain import Plain, cl
from benchmarks.workload import KERNELS, Workload, seconds_of
from runtime import Runtime
from runtime.access.source import Source
from runtime.plan.stages import plan_stages

_ONE_OF_MANY = """
__kernel void k{n}(__global const float *x, __global float *y, int n) {{
    int i = get_group_id(0) * get_local_size(0) + get_local_id(0);
    float sum = {n};
    for (int j = max(0, i - 2); j < min(n, i + 3); j++) sum += x[j] * x[i];
    if (i < n) y[i] = sum;
}}"""


def _sources() -> Iterator[tuple[str, str, Sequence[str]]]:
    yield "200 kernels", "".join(_ONE_OF_MANY.format(n=n) for n in range(200)), [f"k{n}" for n in range(200)]
    table, uses = ",".join(str(n * 7 % 127) for n in range(16384)), "s = s * 5 + T[s & 16383];" * 64
    kernel = f"__kernel void k(__global uint *y) {{ uint s = y[get_global_id(0)]; {uses} y[get_global_id(0)] = s; }}"
    yield "a table of 16,384, used 64 times", f"__constant uchar T[] = {{{table}}};\n{kernel}", ["k"]
    named: dict[str, dict[str, None]] = {}
    for path in sorted(KERNELS.glob("*.json")):
        for step in Workload.load(path.stem, {}).steps:
            named.setdefault(os.fspath(step.source), {})[step.name] = None  # type: ignore[arg-type]
    for file, names in named.items():
        yield "", (KERNELS / file).read_text(), list(names)


def _unseen(text: str) -> str:
    """So that no cache has it. PoCL's looks past comments."""
    return f"{text}\n__constant int tandem_{uuid.uuid4().hex} = 0;\n"


def reading(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """All of a source's kernels, with nothing cached."""

    def read(text: str, names: Sequence[str]) -> float:
        text = _unseen(text)
        return seconds_of(lambda: [rt.kernel(text, name) for name in names])

    def build(baseline: Plain, text: str) -> float:
        program = cl.Program(baseline.context, _unseen(text))
        return seconds_of(lambda: program.build(cache_dir=False).all_kernels())

    first = _ONE_OF_MANY.format(n=0)
    builds = ", ".join(f"{kind} {build(each, first) * 1e3:.0f}" for kind, each in plain.items())
    yield f"the first source of a process, ms: read {read(first, ['k0']) * 1e3:.0f}; built {builds}"
    shares = []
    for label, text, names in _sources():
        for each in rt.hardware:  # it is asked about a macro once, ever
            each.macros(Source("", text, ()).compiler_macros(), ())
        read_s = statistics.median(read(text, names) for _ in range(3))
        built_s = {kind: statistics.median(build(each, text) for _ in range(3)) for kind, each in plain.items()}
        if label:
            builds = ", ".join(f"{kind} {seconds * 1e3:.0f}" for kind, seconds in built_s.items())
            yield f"{label}, ms: read {read_s * 1e3:.0f}; built {builds}"
        else:
            shares.append(read_s / min(built_s.values()))
    yield f"bundled, read over the quickest build: median {statistics.median(shares):.2f}, worst {max(shares):.2f}"


def analysis(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    cold, repeated, device = [], [], rt.hardware[0]
    for path in sorted(KERNELS.glob("*.json")):
        workload = Workload.load(path.stem, {})
        for step in workload.steps[:8]:
            args = workload.arguments(step, workload.arrays)
            bind = partial(
                rt.kernel(step.source, step.name).checker.check, step.size, step.local, args, None, None, None
            )

            def plan(bind: partial = bind) -> None:  # type: ignore[type-arg]
                shape = bind().shape
                plan_stages(shape.layout, shape.whole, device.target.limits())

            cold.append(timeit.timeit(plan, number=1))
            repeated.append(timeit.timeit(plan, number=200) / 200)
    yield f"planning, first: median {statistics.median(cold) * 1e3:.1f} ms, worst {max(cold) * 1e3:.1f} ms"
    yield f"planning, repeated: median {statistics.median(repeated) * 1e6:.0f} us, worst {max(repeated) * 1e6:.0f} us"
