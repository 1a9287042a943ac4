"""Reads PySchedCL's kernel specs, graphs of them and `.task` lists as they are.

Their `break` flags and buffer directions are not trusted: they only say which buffers start random.
"""

import contextlib
import graphlib
import heapq
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from msgspec import Struct, field

from runtime.errors import InputError, located
from runtime.files import read_text
from runtime.job.decoding import MOST_BYTES, check_count, convert, decode_json, find_file
from runtime.job.expressions import (
    FUNCTIONS,
    Number,
    UnknownName,
    as_define,
    evaluate,
    evaluate_all,
    names_in,
    resolve_params,
    whole_number,
)
from runtime.job.model import Buffer, BufferName, Fill, Job, Step
from runtime.job.schema import C_TYPES, Expression, Sizes
from runtime.plan.arguments import LocalMemory

DEFAULT_DATASET = 1024

_FUNCTIONS = {
    **FUNCTIONS,
    "partition_round": lambda count, *_: count,  # our chunks see the whole launch
    "Div": lambda a, b: (operator.floordiv if isinstance(a + b, int) else operator.truediv)(a, b),  # as in Python 2
}
_SPEC_FOLDERS = ("info", "../info", "../../database/info")
_SOURCE_FOLDERS = ("kernel_src", "../kernel_src", "../kernels", "../../database/kernels", "../../../database/kernels")
_WHOLE_LAUNCH = {"size_percent": 100, "offset_percent": 0}
_ALIASES = {"unsigned": "uint", "unsigned int": "uint", "long int": "long"}


class Producer(Struct):
    kernel: int | str
    pos: int


class _Sized(Struct):
    pos: int
    type: str
    size: Expression
    producer: Producer | None = field(default=None, name="from")


class _Variable(Struct):
    pos: int
    type: str
    value: Expression


class Spec(Struct, rename="camel"):
    name: str
    src: str
    global_work_size: Sizes
    local_work_size: Sizes | None = None
    work_dimension: Any = None
    partition: int | None = None
    input_buffers: list[_Sized] = []
    output_buffers: list[_Sized] = []
    io_buffers: list[_Sized] = []
    local_arguments: list[_Sized] = []
    var_arguments: list[_Variable] = []
    symbolic_variables: dict[str, Expression] = {}
    macros: dict[str, Expression] = field(default_factory=dict, name="macros_values")
    id: int | str | None = None
    depends: list[int | str] = []

    @property
    def buffers(self) -> list[_Sized]:
        return [*self.input_buffers, *self.io_buffers, *self.output_buffers]

    @property
    def variables(self) -> set[str]:
        """The names that it declares, or that its expressions use."""
        grids = [each if isinstance(each, list) else [each] for each in (self.global_work_size, self.local_work_size)]
        expressions = [
            *(size for grid in grids for size in grid),
            *(entry.size for entry in (*self.buffers, *self.local_arguments)),
            *(entry.value for entry in self.var_arguments),
            *self.symbolic_variables.values(),
            *self.macros.values(),
        ]
        return (set().union(*map(names_in, expressions)) - _FUNCTIONS.keys()).union(self.symbolic_variables)


def read_specs(path: Path, document: object, settings: Mapping[str, str], search: Sequence[Path]) -> Job:
    """One spec, or a list of them that is a graph."""
    graph = isinstance(document, list)
    check_count(len(document) if isinstance(document, list) else 1, "specs")
    specs: dict[str, Spec] = {}
    for index, entry in enumerate(document if isinstance(document, list) else [document]):
        with located(f"spec {index}") if graph else contextlib.nullcontext():
            spec = convert(entry, Spec)
            if specs.setdefault(id := str(index if spec.id is None else spec.id), spec) is not spec:
                raise InputError(f"id {id} is given twice")
            if not re.fullmatch(r"[\w-]{1,60}", id):  # it becomes part of a file's name under --out
                raise InputError("an id is up to 60 letters, digits, _ and -")
    return job_of(path, specs, dict.fromkeys(specs, path), settings, search, graph)


def job_of(
    path: Path,
    specs: Mapping[str, Spec],
    files: Mapping[str, Path],
    settings: Mapping[str, str],
    search: Sequence[Path],
    graph: bool,
) -> Job:
    """`specs`, and the `files` that they are from, go by id."""
    if not specs:
        raise InputError("it lists no kernels")
    given = _resolve({"dataset": DEFAULT_DATASET, "partition": 0}, specs.values(), settings)
    buffers: dict[str, Buffer] = {}
    steps: dict[str, Step] = {}
    for id in _in_order(specs) if graph else specs:
        spec = specs[id]
        partition = whole_number(given["partition"], 0) if "partition" in settings else spec.partition
        place, prefix = (f"id {id} ({spec.name})", f"{id}_{spec.name}") if graph else (spec.name, spec.name)
        with located(place) if graph else contextlib.nullcontext(), _advising_set():
            params = _params(spec, partition, given["dataset"], {name: given[name] for name in settings})
            step = replace(
                _step(spec, files[id], [path.parent, *search], place, prefix, params, buffers), partition=partition
            )
            steps[id] = _linked(spec, step, steps, buffers) if graph else step
    return Job(path, buffers, tuple(steps.values()), params={"dataset": int(given["dataset"])})


def _resolve(declared: Mapping[str, Number], specs: Iterable[Spec], settings: Mapping[str, str]) -> dict[str, Number]:
    """A setting may be for any variable of the specs."""
    variables = set().union(*(spec.variables for spec in specs)) - _WHOLE_LAUNCH.keys()
    offered = variables if settings.keys() - declared.keys() - variables else variables & settings.keys()
    return resolve_params({**declared, **dict.fromkeys(sorted(offered - declared.keys()), 0)}, settings)


@contextlib.contextmanager
def _advising_set() -> Iterator[None]:
    try:
        yield
    except UnknownName as error:
        raise InputError(f"{error}; give it a value with --set NAME=VALUE") from None


def _in_order(specs: Mapping[str, Spec]) -> list[str]:
    """As listed, but each after those that it depends on or takes a buffer from."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for id, spec in specs.items():
        leaders = [str(each) for each in (*spec.depends, *(b.producer.kernel for b in spec.buffers if b.producer))]
        if unknown := [leader for leader in leaders if leader not in specs]:
            raise InputError(f"id {id} ({spec.name}) depends on id {unknown[0]}, which no spec has")
        sorter.add(id, *leaders)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise InputError(f"these ids depend on each other in a circle: {', '.join(error.args[1])}") from None
    positions, order = {id: position for position, id in enumerate(specs)}, []
    ready: list[tuple[int, str]] = []
    while sorter.is_active():
        for id in sorter.get_ready():
            heapq.heappush(ready, (positions[id], id))
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
    return order


def _linked(spec: Spec, step: Step, earlier: Mapping[str, Step], buffers: dict[str, Buffer]) -> Step:
    """The step with the buffers that it takes `from` others in place of its own."""
    args = list(step.args)
    for entry in spec.buffers:
        if producer := entry.producer:
            with located(f"the argument at pos {entry.pos}"):
                theirs = dict(enumerate(earlier[str(producer.kernel)].args)).get(producer.pos)
                if not isinstance(theirs, BufferName):
                    raise InputError(f"id {producer.kernel} has no buffer at pos {producer.pos}")
                own, shared = buffers.pop(cast(BufferName, args[entry.pos]).name), buffers[theirs.name]
                if own.dtype != shared.dtype:
                    raise InputError(f"it is {own.dtype}, but comes from a buffer of {shared.dtype}")
                buffers[theirs.name], args[entry.pos] = replace(shared, shape=max(own.shape, shared.shape)), theirs
    only_ordered = set(map(str, spec.depends)) - {str(each.producer.kernel) for each in spec.buffers if each.producer}
    after = tuple(position for position, id in enumerate(earlier if only_ordered else ()) if id in only_ordered)
    return replace(step, args=tuple(args), after=after)


def _params(spec: Spec, partition: int | None, dataset: Number, settings: Mapping[str, Number]) -> dict[str, Number]:
    params = {"dataset": dataset, **_WHOLE_LAUNCH, "partition": partition or 0, **settings}
    for name, value in spec.symbolic_variables.items():
        with located(f"symbolicVariables.{name}"):
            params[name] = settings[name] if name in settings else evaluate(value, params, _FUNCTIONS)
    return params


def listed_lines(text: str) -> Iterator[tuple[int, str]]:
    """With their numbers, and without comments and empty ones."""
    check_count(len(lines := text.splitlines()), "lines")
    for number, line in enumerate(lines, 1):
        if (line := re.sub(r"(^|\s)#.*", "", line)).strip(" \t,;"):
            yield number, line.strip()


def load_spec(name: str, listing: Path, search: Sequence[Path]) -> tuple[Path, Spec]:
    """One that the file `listing` names."""
    path = find_file(name, [listing.parent, *search, *(listing.parent / each for each in _SPEC_FOLDERS)])
    text = read_text(path, most_bytes=MOST_BYTES)
    with located(path.name):
        return path, convert(decode_json(text), Spec)


def read_task_list(path: Path, text: str, settings: Mapping[str, str], search: Sequence[Path]) -> Job:
    """Each line is `spec.json class dataset`."""
    if settings.keys() & {"dataset", "partition"}:
        raise InputError("--set does not apply to a .task list's class and dataset: each line gives its own")
    tasks = []
    for number, line in listed_lines(text):
        with located(f"line {number}"):
            if not (match := re.fullmatch(r"(.+?)[\s,;]+(\d{1,18})[\s,;]+(\d{1,18})[\s,;]*", line)):
                raise InputError(f"{line[:80]!r} is not `spec.json class dataset`")
            tasks.append((number, *load_spec(match[1], path, search), int(match[2]), int(match[3])))
    if not tasks:
        raise InputError("it lists no kernels")
    given = _resolve({}, (task[2] for task in tasks), settings)
    buffers: dict[str, Buffer] = {}
    steps: list[Step] = []
    for number, spec_path, spec, partition, dataset in tasks:
        with located(f"line {number}"), located(spec_path.name), _advising_set():
            place, prefix = f"line {number} ({spec.name})", f"{len(steps)}_{spec.name}"
            params = _params(spec, partition, dataset, given)
            step = _step(spec, spec_path, [path.parent, *search], place, prefix, params, buffers)
            steps.append(replace(step, partition=partition))
    return Job(path, buffers, tuple(steps))


def _step(
    spec: Spec,
    path: Path,
    search: Sequence[Path],
    place: str,
    prefix: str,
    params: Mapping[str, Number],
    buffers: dict[str, Buffer],
) -> Step:
    """Adds the spec's buffers to `buffers`."""

    def sizes(given: Sizes) -> tuple[int, ...]:
        listed = given if isinstance(given, list) else [given]
        return tuple(whole_number(value, 1) for each in listed for value in evaluate_all(each, params, _FUNCTIONS))

    if not spec.name.isidentifier():
        raise InputError(f"name {spec.name!r} is not a kernel's name")
    args: dict[int, object] = {}
    entries: list[_Sized | _Variable] = [*spec.buffers, *spec.local_arguments, *spec.var_arguments]
    for entry in entries:
        with located(f"the argument at pos {entry.pos}"):
            if entry.pos in args:
                raise InputError("it is given twice")
            dtype, lanes = _type(entry.type)
            if isinstance(entry, _Variable):
                values = evaluate_all(entry.value, params, _FUNCTIONS)
                values = [int(v) if dtype.kind in "iu" and math.isfinite(v) else v for v in values]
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
        source = find_file(spec.src, [path.parent, *search, *(path.parent / each for each in _SOURCE_FOLDERS)])
    except InputError as error:
        raise InputError(f"{error}; name its folder with --source-path") from None
    with located("globalWorkSize"):
        size = sizes(spec.global_work_size)
    with located("localWorkSize"):
        local = sizes(spec.local_work_size or []) or None
    defines = {name: as_define(value, params, _FUNCTIONS) for name, value in spec.macros.items()}
    return Step(place, spec.name, source, size, tuple(args[pos] for pos in range(len(args))), local, None, defines)


def _type(name: str) -> tuple[np.dtype[np.generic], int]:
    match = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", _ALIASES.get(name, name))
    if not match or match[1] not in C_TYPES:
        raise InputError(f"type {name!r} is not one of OpenCL's numbers or vectors")
    return np.dtype(C_TYPES[match[1]]), int(match[2] or 1)
