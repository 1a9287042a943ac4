"""Reads Tandem's own job files."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from runtime.errors import InputError, located
from runtime.job.arrays import stored_layout
from runtime.job.decoding import check_count, check_version, convert, find_file
from runtime.job.expressions import CONSTANTS, Number, as_define, evaluate, resolve_params, whole_number
from runtime.job.loops import DEEPEST, count_launches
from runtime.job.model import Buffer, BufferName, Define, Fill, Indices, Job, Loop, Step
from runtime.job.schema import C_TYPES, DTYPES, VERSION, BufferEntry, Init, JobFile, KernelEntry, LoopEntry, Sizes
from runtime.plan.arguments import LocalMemory, Sampler
from runtime.plan.calls import coarsening

_MOST_VARIANTS = 1024


def read_job(path: Path, document: object, settings: Mapping[str, str], search: Sequence[Path]) -> Job:
    if isinstance(document, dict):
        check_version(document.get("version", VERSION), VERSION)
    file = convert(document, JobFile)
    for what, count in (
        ("params", len(file.params)),
        ("buffers", len(file.buffers)),
        ("entries", _count(file.kernels)),
    ):
        check_count(count, what)
    reader = _Reader([path.parent, *search], resolve_params(file.params, settings), {})
    for name, entry in file.buffers.items():
        with located(f"buffers.{name}"):
            reader.buffers[name] = reader.buffer(name, convert(entry, BufferEntry))
    steps = tuple(entry for entry in reader.entries("", file.kernels, ()) if isinstance(entry, Step | Loop))
    for name in file.outputs or ():
        if name not in reader.buffers:
            raise InputError(f"outputs: there is no buffer {name!r}")
    outputs = None if file.outputs is None else tuple(file.outputs)
    plain = {name: value for name, value in reader.params.items() if type(file.params[name]) is type(value) is int}
    return Job(path, reader.buffers, steps, outputs, count_launches(steps), plain)


@dataclass
class _Reader:
    folders: list[Path]
    params: dict[str, Number]
    buffers: dict[str, Buffer]
    sources: dict[str, Path] = field(default_factory=dict)  # that have been found

    def sizes(self, key: str, given: Sizes, least: int) -> tuple[int, ...]:
        with located(key):
            listed = given if isinstance(given, list) else [given]
            return tuple(whole_number(evaluate(each, self.params), least) for each in listed)

    def is_unknown(self, text: str) -> bool:
        """Whether it is a name, but of no number."""
        return text.isidentifier() and text not in self.params and text not in CONSTANTS

    def buffer(self, name: str, entry: BufferEntry) -> Buffer:
        if not re.fullmatch(r"\w[\w.+ -]{0,99}", name):  # it becomes a file's name under --out
            raise InputError("a buffer's name is up to 100 letters, digits, spaces and _ . + -")
        if name in self.params:
            raise InputError("a param has the same name")
        dtype = None if entry.dtype is None else _dtype(entry.dtype)
        shape = None if entry.shape is None else self.sizes("shape", entry.shape, 0)
        if shape and (len(shape) > 32 or max(shape) >= 1 << 62):
            raise InputError("shape: the limits are 32 dimensions, each below 2**62")
        if entry.file is None:
            if dtype is None or shape is None:
                raise InputError("a buffer needs a `file`, or a `dtype` and a `shape`")
            with located("init"):
                return Buffer(name, dtype, shape, self.fill(entry.init, dtype, shape), entry.tolerance)
        if entry.init is not None:
            raise InputError("give `file` or `init`, not both")
        path = find_file(entry.file, self.folders[:1])
        stored_dtype, stored_shape = stored_layout(path, dtype, shape)
        native = stored_dtype.newbyteorder("=")
        if (dtype is not None and dtype != native) or shape not in (None, stored_shape):
            raise InputError(
                f"{entry.file} holds {native} of shape {list(stored_shape)}, but the job says "
                f"{dtype or native} of shape {list(stored_shape if shape is None else shape)}; a file needs neither key"
            )
        return Buffer(name, native, stored_shape, path, entry.tolerance)

    def fill(self, init: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Fill:
        named = {
            "zeros": Fill("value", 0),
            "ones": Fill("value", 1),
            "random": Fill("random", 0, 100 if dtype.kind in "iu" else 1),
        }
        init = init.strip() if isinstance(init, str) and init.strip() else init
        if isinstance(init, str) and init.lower() == "arange":
            init = Init(arange=(0, 1))
        if init is None or (isinstance(init, str) and init.lower() in named):
            return named[(init or "zeros").lower()]
        if isinstance(init, str) and self.is_unknown(init):
            raise InputError(f"{init!r} is neither a param nor one of arange, {', '.join(named)}")
        if not isinstance(init, Init):
            return Fill("value", _storable(self.value(init), dtype, shape))
        if (init.random is None) == (init.arange is None):
            raise InputError("give either `random` or `arange`")
        first, second = (evaluate(each, self.params) for each in init.random or init.arange or ())
        if init.random and not first < second:
            raise InputError(f"the range from {first} up to {second} is empty")
        last = second - (dtype.kind in "iu") if init.random else first + second * max(0, math.prod(shape) - 1)
        _storable([first, last], dtype, (2,))
        if dtype.kind in "iu" and second != int(second):
            raise InputError(f"{second} is not a whole number")
        return Fill("random" if init.random else "arange", first, second)

    def value(self, given: Any) -> Any:
        """A number, or lists and objects of numbers."""
        if isinstance(given, list):
            return [self.value(each) for each in given]
        if isinstance(given, dict):
            return {key: self.value(each) for key, each in given.items()}
        return evaluate(given, self.params)

    def argument(self, key: object, given: Any) -> object:
        with located(f"args[{key}]"):
            if isinstance(given, str) and given in self.buffers:
                return BufferName(given)
            if isinstance(given, str) and self.is_unknown(given):
                raise InputError(f"there is no buffer or param {given!r} (the buffers are: {', '.join(self.buffers)})")
            if isinstance(given, dict) and given.keys() == {"local_bytes"}:
                return LocalMemory(*self.sizes("local_bytes", [given["local_bytes"]], 1))
            if isinstance(given, dict) and given.keys() == {"sampler"}:
                return convert(given["sampler"], Sampler)
            return self.value(given)

    def entries(
        self, within: str, listed: list[Any], indices: tuple[str, ...]
    ) -> Iterator[Step | Loop | Callable[[Indices], Step]]:
        for position, given in enumerate(listed):
            place = f"{within}kernels[{position}]"
            if isinstance(given, dict) and given.keys() & {"repeat", "kernels"}:
                with located(place):
                    loop = self.loop(place, convert(given, LoopEntry), indices)
                inner = (*indices, loop.index or "")
                yield replace(loop, body=tuple(self.entries(f"{place}.", given["kernels"], inner)))
                continue
            with located(
                place := place + (f" ({given['name']})" if isinstance(given, dict) and "name" in given else "")
            ):
                entry = convert(given, KernelEntry)
                source = self.sources.get(entry.src) or self.sources.setdefault(
                    entry.src, find_file(entry.src, self.folders)
                )
                varies = indices and _mentions(
                    [value for key, value in given.items() if key not in ("name", "src")], indices
                )
                step = partial(self.step_at, place, entry, source) if varies else self.step(place, entry, source)
            idle = isinstance(step, Step) and not all(step.size)
            yield Loop(place, 0, None, (step,)) if idle else step

    def loop(self, place: str, entry: LoopEntry, indices: tuple[str, ...]) -> Loop:
        """Without its body."""
        if len(indices) == DEEPEST:
            raise InputError(f"loops nest at most {DEEPEST} deep")
        if entry.index is not None and not entry.index.isidentifier():
            raise InputError(f"index {entry.index!r} is not a name")
        if entry.index in (*self.params, *self.buffers, *indices):
            raise InputError(f"index {entry.index!r} is already a param, a buffer or an outer loop's index")
        swapped, saved = [name for names in entry.swap for name in names], entry.save.buffers if entry.save else []
        for name in (*swapped, *saved):
            if name not in self.buffers:
                raise InputError(f"{'swap' if name in swapped else 'save'}: there is no buffer {name!r}")
            if swapped.count(name) > 1:
                raise InputError(f"swap: {name} is listed twice")
        for first, *others in entry.swap:
            for other in others:
                if len({(self.buffers[name].dtype, self.buffers[name].shape) for name in (first, other)}) > 1:
                    raise InputError(f"swap: {first} and {other} differ in dtype or shape")

        def repeat(now: Indices) -> int:
            with located(place):
                return self.at(now).sizes("repeat", entry.repeat, 0)[0]

        every = self.sizes("save.every", entry.save.every, 1)[0] if entry.save else 1
        times = repeat if _mentions(entry.repeat, indices) else self.sizes("repeat", entry.repeat, 0)[0]
        return Loop(place, times, entry.index, (), tuple(map(tuple, entry.swap)), tuple(dict.fromkeys(saved)), every)

    def at(self, indices: Indices) -> "_Reader":
        return _Reader(self.folders, {**self.params, **indices}, self.buffers)

    def step_at(self, place: str, entry: KernelEntry, source: Path, indices: Indices) -> Step:
        place += "".join(f" at {name}={value}" for name, value in indices.items())
        with located(place):
            return self.at(indices).step(place, entry, source)

    def step(self, place: str, entry: KernelEntry, source: Path) -> Step:
        if not entry.tune:
            return self.plain_step(place, entry, source)
        tunable = {}
        for name, values in entry.tune.items():
            if name in self.params or name in self.buffers:
                raise InputError(f"tune: {name} is already a param, a buffer or a loop's index")
            if any(isinstance(value, float) and not math.isfinite(value) for value in values):
                raise InputError(f"tune: a value of {name} is not finite")
            usual = [] if entry.defines.get(name) is None else [entry.defines[name]]
            tunable[name] = tuple(dict.fromkeys(cast(Define, as_define(v, self.params)) for v in (*usual, *values)))
        if math.prod(map(len, tunable.values())) > _MOST_VARIANTS:
            raise InputError(f"tune: the values may make at most {_MOST_VARIANTS:,} combinations")

        def variant(given: Mapping[str, Define]) -> Step:
            chosen = {name: values[0] for name, values in tunable.items()} | dict(given)
            numbers = {name: value for name, value in chosen.items() if not isinstance(value, str)}
            step = _Reader(self.folders, self.params | numbers, self.buffers).plain_step(place, entry, source)
            return replace(step, defines={**step.defines, **chosen}, tunable=tunable, variant=variant)

        return variant({})

    def plain_step(self, place: str, entry: KernelEntry, source: Path) -> Step:
        given, coarsen = entry.args, entry.coarsen
        with located("flops"):
            flops = None if entry.flops is None else evaluate(entry.flops, self.params)
            if flops is not None and not 0 <= flops < math.inf:
                raise InputError(f"{flops} is not a count")
        with located("coarsen"):
            factors = None if coarsen is None else self.value(coarsen)
        args = (
            {key: self.argument(key, each) for key, each in given.items()}
            if isinstance(given, dict)
            else tuple(self.argument(index, each) for index, each in enumerate(given))
        )
        return Step(
            place,
            entry.name,
            source,
            self.sizes("global", entry.size, 0),
            args,
            None if entry.local is None else self.sizes("local", entry.local, 1),
            None if entry.offset is None else self.sizes("offset", entry.offset, 0),
            {name: as_define(value, self.params) for name, value in entry.defines.items()},
            entry.options if isinstance(entry.options, str) else tuple(entry.options),
            None if entry.partition is None else self.sizes("partition", entry.partition, 0)[0],
            entry.device,
            flops=flops,
            coarsen=coarsening(factors),
        )


def _count(entries: object) -> int:
    listed = entries if isinstance(entries, list) else []
    return len(listed) + sum(_count(each.get("kernels")) for each in listed if isinstance(each, dict))


def _mentions(given: object, names: Sequence[str]) -> bool:
    if isinstance(given, list | dict):
        return any(_mentions(each, names) for each in (given.values() if isinstance(given, dict) else given))
    return isinstance(given, str) and not set(names).isdisjoint(re.findall(r"\w+", given))


def _dtype(name: str) -> np.dtype[Any]:
    name = C_TYPES.get(name.lower(), name.lower())
    if name not in DTYPES:
        raise InputError(f"dtype {name!r} is not one of {', '.join(DTYPES)}")
    return np.dtype(name)


def _storable(values: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """The values as an array that fills the buffer, if its type holds them."""
    try:
        with np.errstate(over="raise"):
            array = np.array(values, dtype)
        if dtype.kind in "iu" and array.tolist() != values:
            raise ValueError("they are not whole numbers")
        return array.reshape(shape) if array.ndim else array
    except (ValueError, TypeError, ArithmeticError) as error:
        raise InputError(f"the values do not fit {dtype} of shape {list(shape)}: {error}") from None
