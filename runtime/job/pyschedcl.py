"""Reads PySchedCL's kernel specs and `.task` lists as they are.

Their `break` flags and buffer directions are not trusted: they only say which buffers start random.
"""

import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from runtime.errors import InputError, located
from runtime.files import read_text
from runtime.job.decoding import convert, decode_json, find_file
from runtime.job.expressions import FUNCTIONS, Number, evaluate, evaluate_all, resolve_params, whole_number
from runtime.job.model import Buffer, BufferName, Fill, Job, Step
from runtime.job.native import C_TYPES
from runtime.job.schema import Expression, Sizes
from runtime.plan.launch import LocalMemory

DEFAULT_DATASET = 1024

_FUNCTIONS = {
    **FUNCTIONS,
    "partition_round": lambda count, *_: count,  # our chunks see the whole launch
    "Div": lambda a, b: (operator.floordiv if isinstance(a + b, int) else operator.truediv)(a, b),  # as in Python 2
}
_ALIASES = {"unsigned": "uint", "unsigned int": "uint", "long int": "long"}


class _Sized(Struct):
    pos: int
    type: str
    size: Expression


class _Variable(Struct):
    pos: int
    type: str
    value: Expression


class _Spec(Struct, rename="camel"):
    name: str
    src: str
    global_work_size: Sizes
    local_work_size: Sizes | None = None
    partition: int | None = None
    input_buffers: list[_Sized] = []
    output_buffers: list[_Sized] = []
    io_buffers: list[_Sized] = []
    local_arguments: list[_Sized] = []
    var_arguments: list[_Variable] = []


def read_spec(path: Path, document: object, settings: Mapping[str, str], search: Sequence[Path]) -> Job:
    spec = convert(document, _Spec)
    params = resolve_params({"dataset": DEFAULT_DATASET, "partition": spec.partition or 0}, settings)
    partition = whole_number(params["partition"], 0) if "partition" in settings else spec.partition
    buffers: dict[str, Buffer] = {}
    step = _step(spec, path, search, spec.name, spec.name, partition, params["dataset"], buffers)
    return Job(path, buffers, (step,))


def read_task_list(path: Path, text: str, settings: Mapping[str, str], search: Sequence[Path]) -> Job:
    """Each line is `spec.json class dataset`."""
    if settings:
        raise InputError("--set does not apply to a .task list: each line gives its own class and dataset")
    buffers: dict[str, Buffer] = {}
    steps: list[Step] = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := re.sub(r"(^|\s)#.*", "", line)).strip(" \t,;"):
            continue
        with located(f"line {number}"):
            if not (match := re.fullmatch(r"\s*(.+?)[\s,;]+(\d{1,18})[\s,;]+(\d{1,18})[\s,;]*", line)):
                raise InputError(f"{line.strip()[:80]!r} is not `spec.json class dataset`")
            spec_path = find_file(match[1], [path.parent, *search, path.parent / "info", path.parent / "../info"])
            spec_text = read_text(spec_path)
            with located(spec_path.name):
                spec = convert(decode_json(spec_text), _Spec)
                place, prefix = f"line {number} ({spec.name})", f"{len(steps)}_{spec.name}"
                steps.append(
                    _step(spec, spec_path, [path.parent, *search], place, prefix, int(match[2]), int(match[3]), buffers)
                )
    if not steps:
        raise InputError("it lists no kernels")
    return Job(path, buffers, tuple(steps))


def _step(
    spec: _Spec,
    path: Path,
    search: Sequence[Path],
    place: str,
    prefix: str,
    partition: int | None,
    dataset: Number,
    buffers: dict[str, Buffer],
) -> Step:
    """Adds the spec's buffers to `buffers`."""
    params = {"dataset": dataset, "size_percent": 100, "offset_percent": 0, "partition": partition or 0}

    def sizes(given: Sizes) -> tuple[int, ...]:
        listed = given if isinstance(given, list) else [given]
        return tuple(whole_number(value, 1) for each in listed for value in evaluate_all(each, params, _FUNCTIONS))

    if not spec.name.isidentifier():
        raise InputError(f"name {spec.name!r} is not a kernel's name")
    args: dict[int, object] = {}
    entries: list[_Sized | _Variable] = [
        *spec.input_buffers, *spec.io_buffers, *spec.output_buffers, *spec.local_arguments, *spec.var_arguments
    ]  # fmt: skip
    for entry in entries:
        with located(f"the argument at pos {entry.pos}"):
            if entry.pos in args:
                raise InputError("it is given twice")
            dtype, lanes = _type(entry.type)
            if isinstance(entry, _Variable):
                values = [int(v) if dtype.kind in "iu" else v for v in evaluate_all(entry.value, params, _FUNCTIONS)]
                args[entry.pos] = values[0] if lanes == 1 and len(values) == 1 else values
                continue
            count = whole_number(evaluate(entry.size, params, _FUNCTIONS), 0) * (4 if lanes == 3 else lanes)
            if entry in spec.local_arguments:
                args[entry.pos] = LocalMemory(count * dtype.itemsize)
                continue
            # The ranges that PySchedCL draws from.
            random = Fill("random", 0, 1 if dtype.kind == "f" else 128 if dtype.itemsize == 1 else 4096)
            name = f"{prefix}_arg{entry.pos}"
            buffers[name] = Buffer(
                name, dtype, (count,), Fill("value") if entry in spec.output_buffers else random, growable=True
            )
            args[entry.pos] = BufferName(name)
    if missing := set(range(len(args))) - args.keys():
        raise InputError(f"no argument has pos {min(missing)}")
    try:
        source = find_file(spec.src, [path.parent, *search, path.parent / "kernel_src", path.parent / "../kernel_src"])
    except InputError as error:
        raise InputError(f"{error}; name its folder with --source-path") from None
    with located("globalWorkSize"):
        size = sizes(spec.global_work_size)
    with located("localWorkSize"):
        local = sizes(spec.local_work_size or []) or None
    return Step(
        place, spec.name, source, size, tuple(args[pos] for pos in range(len(args))), local, partition=partition
    )


def _type(name: str) -> tuple[np.dtype[np.generic], int]:
    match = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", _ALIASES.get(name, name))
    if not match or match[1] not in C_TYPES:
        raise InputError(f"type {name!r} is not one of OpenCL's numbers or vectors")
    return np.dtype(C_TYPES[match[1]]), int(match[2] or 1)
