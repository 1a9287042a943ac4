"""A kernel that can be called like PyOpenCL's."""

import copy
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Integral
from operator import call, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.access.grid import Grid
from runtime.access.options import allow_uneven_groups
from runtime.access.source import Source
from runtime.api.admission import check_writeable
from runtime.api.arguments import check_arguments, tokenizer
from runtime.api.arrays import Array
from runtime.api.blocks import Row
from runtime.api.deadlines import submit_request, within
from runtime.api.geometry import Sizes, make_grid
from runtime.api.habits import Habit
from runtime.api.launcher import Launcher
from runtime.api.request import Request, Shape
from runtime.api.scalars import Packed
from runtime.api.signature import read_kernel
from runtime.api.storages import Storages, gather_storages
from runtime.api.sweeps import Sweep
from runtime.api.task import Task
from runtime.devices.stream import Tokens
from runtime.errors import InputError, located
from runtime.measure.costs import KernelCosts
from runtime.memory.failures import spoiling
from runtime.memory.flags import is_writeable
from runtime.memory.inputs import wait_to_read
from runtime.memory.locks import Use, write_locks
from runtime.memory.owners import principal_of
from runtime.plan.launch import Extent, Launch, LocalMemory
from runtime.plan.layout import Binding, Layout
from runtime.plan.memory import address_of, window
from runtime.tune.library import Tuning

Scalars = tuple[tuple[int, bytes], ...]  # by parameter
ByteCounts = tuple[tuple[int, int], ...]

_MOST_SWEEPS, _FEW_SHAPES = 64, 4
_BYTES_AN_ANALYSIS = 16 << 20  # that could be copied in the time of one
_NUMBERS = frozenset([int, float, bool, bytes, *np.sctypeDict.values()]) - {np.void}  # they view no array


class NoWorkItems(InputError):
    """Of a launch that is otherwise in order."""


@dataclass(slots=True)
class _Given:
    size: Any
    local: Any
    offset: Any
    args: Sequence[Any]
    partition: int | None
    device: str | None
    key: Any  # equal for calls that differ only in scalars that shape nothing
    tokens: Tokens


class Call:
    """A kernel with its arguments, from `Kernel.bind`. Calling it starts the launch."""

    def __init__(
        self, kernel: "Kernel", size: Any, local: Any, args: Sequence[Any], offset: Any, device: str | None
    ) -> None:
        self.kernel, self.args, self._given = kernel, args, (size, local, offset, device)
        self._checked: Request | None = None

    def __call__(self) -> Task:
        size, local, offset, device = self._given
        return self.kernel(size, local, *self.args, global_offset=offset, device=device)

    def is_empty(self) -> bool:
        """The first time, this checks it."""
        try:
            self._checked = self._checked or self._new_request(self.args)
        except NoWorkItems:
            return True
        return False

    def request(self, copies: Mapping[int, NDArray[Any]]) -> Request:
        """A new one, with copies in place of some arrays. Only what can have changed is checked again."""
        if copies or not (self._checked and self._checked.repeatable):
            return self._new_request([copies.get(id(arg), arg) for arg in self.args])
        with located(f"kernel {self.kernel.name}"):
            self.kernel.launcher.check_open()
            check_writeable(self._checked)
        return copy.copy(self._checked)

    def _new_request(self, args: Sequence[Any]) -> Request:
        size, local, offset, device = self._given
        with located(f"kernel {self.kernel.name}"):
            self.kernel.launcher.check(request := self.kernel.request(size, local, args, offset, None, device))
        return request


def _picker(indices: Sequence[int]) -> Callable[[Tokens], Hashable]:
    return itemgetter(*indices) if indices else len


class Kernel:
    def __init__(self, source: Source, name: str, launcher: Launcher, coarsen: Mapping[str, int]) -> None:
        self.name, self._coarsen = name, coarsen
        self._text, self.launcher, self._direct = source.text, launcher, launcher.direct
        self._lock, self._inputs = launcher.common.lock, launcher.inputs
        self.source, self.summary, self.edits, self._refused = read_kernel(source, name, launcher.devices)
        self._costs: KernelCosts | None = None  # read from the disk when it is first launched
        self._make_grid = partial(
            make_grid,
            self.summary,
            largest_group=min(device.traits.largest_group for device in launcher.devices),
            uneven=allow_uneven_groups(source.options),
        )
        # Only the arguments that reach an index or a loop shape a launch: a new seed or scale needs no new plan.
        self._shaping = self.summary.shaping_params()
        summary, params = self.summary, self.summary.params
        self._tokenizers = [tokenizer(param) for param in params]
        telling = [index for index, param in enumerate(params) if param.kind != "value" or index in self._shaping]
        self._indices = {i: params[i].type.dtype[0] == "i" for i in self._shaping if params[i].type.kind == "number"}
        self._telling, self._unswept = _picker(telling), _picker([i for i in telling if i not in self._indices])
        self._arrayless = _picker([index for index in telling if params[index].kind in ("value", "local", "sampler")])
        self._values = [index for index, param in enumerate(params) if param.kind == "value"]
        self._arrays = [  # each parameter's place, and all of its `Use` but the array
            (index, (summary.reads(index), summary.writes(index), summary.label(index), summary.updates(index)))
            for index, param in enumerate(params)
            if param.kind in ("global", "constant", "image")
        ]
        self.habits: dict[Hashable, Habit] = {}
        self._sweeps: dict[Hashable, Sweep] = {}
        self._grid = lru_cache(maxsize=16, typed=True)(self._make_grid)
        self._shape = lru_cache(maxsize=256)(self._lay_out)  # for arrays of the same sizes
        self._placed = lru_cache(maxsize=256)(self._place)  # for the very same arrays

    def __call__(
        self,
        global_size: Sizes,
        local_size: Sizes | None,
        *args: Any,
        global_offset: Sizes | None = None,
        partition: int | None = None,
        device: str | None = None,
        deadline: float | None = None,
    ) -> Task:
        """Start the kernel once the earlier tasks that share its arrays are done."""
        if len(args) == len(self._tokenizers):
            for index in self._values:
                if type(args[index]) not in _NUMBERS:
                    wait_to_read(args[index])
        if deadline is not None:
            if partition is not None:
                raise InputError(f"kernel {self.name}: a launch with a deadline has no partition class")
            bound = Call(self, global_size, local_size, args, global_offset, device)
            return submit_request(self.launcher, [bound], within(deadline))
        task = None
        key: Hashable
        try:
            tokens: Tokens = tuple(map(call, self._tokenizers, args))
            key = (self, global_size, local_size, global_offset, partition, device, len(args), self._telling(tokens))
            known = self._direct.known.get(key)
        except Exception:  # the checks below say what is wrong, if anything is
            key, tokens, known = None, (), None
        if known and known.claimed:  # its arrays are in its hands already
            with self._lock:
                task = self._direct.again(known, tokens, args) if known.claimed else None
        if task and not self.launcher.recordings:
            return task
        given = _Given(global_size, local_size, global_offset, args, partition, device, key, tokens)
        if not task and (spoiling or write_locks.may_clash) and (uses := self.uses(args)):
            task = self._inputs.in_turn(uses, partial(self._launch, given))
        task = task or self._launch(given)
        if self.launcher.recordings:
            self._record(given)
        return task

    def _launch(self, given: _Given) -> Task:
        if self.habits and given.key and (habit := self.habits.get(self.habit_key(given.key, given.tokens))):
            with self._lock:
                if task := self.launcher.habits.run(habit, given.tokens, given.args):
                    return task
        try:
            for arg in given.args:
                if isinstance(arg, np.ndarray) and principal_of(arg) is not arg:
                    return self._take_and_start(given)
            return self._start(given)
        except NoWorkItems:
            return self.launcher.idle_task(self.uses(given.args))
        except InputError as error:
            raise InputError(f"kernel {self.name}: {error}") from None

    def uses(self, args: Sequence[Any]) -> list[Use]:
        """Of the NumPy arrays, leaving out those that the checks will refuse."""
        return [
            Use(array, *rest)
            for index, rest in (self._arrays if len(args) == len(self._tokenizers) else ())
            if isinstance(array := args[index], np.ndarray) and array.flags.c_contiguous and not array.dtype.hasobject
        ]

    def writes_resident(self, args: Sequence[Any]) -> bool:
        return any(isinstance(arg, Array) and self.summary.writes(index) for index, arg in enumerate(args))

    def _take_and_start(self, given: _Given) -> Task:
        def start(copies: Mapping[int, NDArray[Any]]) -> Task:
            if not copies:
                return self._start(given)
            args = [copies.get(id(arg), arg) for arg in given.args]
            tokens = tuple(map(call, self._tokenizers, args)) if given.key else ()
            key = given.key and (*given.key[:-1], self._telling(tokens))
            size, local, offset = given.size, given.local, given.offset
            return self._start(_Given(size, local, offset, args, given.partition, given.device, key, tokens))

        return self._inputs.launch(self.uses(given.args), self.writes_resident(given.args), start)

    def habit_key(self, key: Any, tokens: Tokens) -> Hashable:
        """From a call's key: equal for calls that differ only in their arrays, and in scalars that shape nothing."""
        return key[:-1], self._arrayless(tokens)

    def bind(
        self,
        global_size: Sizes,
        local_size: Sizes | None,
        *args: Any,
        global_offset: Sizes | None = None,
        device: str | None = None,
    ) -> Call:
        """The launch, not started yet, for `Runtime.submit`."""
        wait_to_read([arg for index, arg in enumerate(args) if index in self._values])
        return Call(self, *self._frozen(global_size, local_size, args, global_offset), device)

    def _frozen(self, size: Any, local: Any, args: Sequence[Any], offset: Any) -> tuple[Any, Any, list[Any], Any]:
        """The caller may go on to change a list that it has passed."""
        size, local, offset = copy.deepcopy((size, local, offset))
        return size, local, [copy.deepcopy(arg) if i in self._values else arg for i, arg in enumerate(args)], offset

    def _start(self, given: _Given) -> Task:
        direct, partition, device = self._direct, given.partition, given.device
        if known := direct.known.get(given.key):
            with self._lock:
                if task := direct.again(known, given.tokens, given.args):
                    return task
        family = given.key and (self, partition, device, len(given.args), self._unswept(given.tokens))
        if (known := direct.known.get(family)) and (sweep := self._sweeps.get(family)):
            grid = self._grid(given.size, given.local, given.offset)
            if sweep.is_clear(grid, given.tokens):
                with self._lock:
                    if task := direct.reshaped(known, given.tokens, grid):
                        return task
        request = self.request(given.size, given.local, given.args, given.offset, partition, device)
        if not given.key:
            given.key, given.tokens = self._identify(request, given.args)
        sweeping = bool(family) and given.key not in direct.known and self._sweeps_now(family, request)
        return self.launcher.start(request, family if sweeping else given.key, given.tokens, sweeping)

    def _sweeps_now(self, family: Hashable, request: Request) -> bool:
        """For a launch new to the stream: whether analysing its like has cost more than whole copies would."""
        if len(self._sweeps) > _MOST_SWEEPS:
            self._sweeps.clear()
        sweep, layout = self._sweeps.get(family), request.launch.layout
        if not sweep or sweep.sizes != layout.sizes:
            sweep = self._sweeps[family] = Sweep(self.summary, self._indices, layout.sizes)
        sweep.analysed = sweep.analysed + 1 if sweep.era is self._direct.era else 1
        sweep.era = self._direct.era
        return sweep.analysed > _FEW_SHAPES + sum(layout.storage_bytes.values()) // _BYTES_AN_ANALYSIS

    def _record(self, given: _Given) -> None:
        if (recording := self.launcher.recordings.get(threading.get_ident())) is not None:
            size, local, args, offset = self._frozen(given.size, given.local, given.args, given.offset)
            hints: dict[str, Any] = {"global_offset": offset, "partition": given.partition, "device": given.device}
            recording.add(given.key, given.tokens, partial(self, size, local, *args, **hints))

    def _identify(self, request: Request, args: Sequence[Any]) -> tuple[Hashable, Tokens]:
        """For a valid call in unusual terms, such as sizes in a list."""
        pairs = zip(self._tokenizers, request.launch.args, args, strict=True)
        tokens = tuple([checked if isinstance(checked, bytes) else token(arg) for token, checked, arg in pairs])
        return (self, request.launch.layout.grid, request.partition, request.pin, self._telling(tokens)), tokens

    def request(
        self,
        size: Sizes,
        local: Sizes | None,
        given: Sequence[object],
        offset: Sizes | None,
        partition: int | None,
        device: str | None,
        reference: bool = False,
    ) -> Request:
        """A `reference` launch relies on none of the analysis: whole buffers, the untouched source."""
        if partition is not None and not (isinstance(partition, Integral) and 0 <= partition <= 10):
            raise InputError(f"partition {partition!r} must be an integer from 0 to 10")
        summary = self.summary
        grid = self._make_grid(size, local, offset)
        args = check_arguments(summary, given)
        if 0 in grid.size:
            self.launcher.check_open()
            raise NoWorkItems(f"global size {list(grid.size)} has no work-items")
        extents, local_bytes, images, lent, lasting = [], [], {}, [], list[object]()
        repeatable = True
        for index, arg in enumerate(args):
            if isinstance(arg, Array):
                if arg.launcher is not self.launcher:
                    raise InputError(f"{summary.params[index].name} is an array of another Runtime")
                lasting.append(arg)
                args[index] = arg.backing
                extents.append(Extent(index, arg.datum.address, arg.nbytes))
            elif isinstance(arg, np.ndarray):
                if not summary.understood and summary.params[index].const and not is_writeable(arg):
                    # Such a kernel is taken to write every buffer. Let that not bar a read-only `const` one.
                    wait_to_read(arg)
                    args[index], repeatable = (arg := arg.copy()), False
                extents.append(Extent(index, address_of(arg), arg.nbytes))
                lent.append(Use(arg, True, summary.writes(index), summary.label(index)))
                if summary.params[index].kind == "image":
                    images[index] = window(extents[-1].address, arg.nbytes, arg).view(arg.dtype).reshape(arg.shape)
            elif isinstance(arg, LocalMemory):
                local_bytes.append((index, arg.size))
        scalars = tuple([(index, args[index]) for index in self._shaping])
        shape, (_, addresses, alignments) = self._placed(grid, scalars, tuple(extents), tuple(local_bytes), reference)
        launch = Launch(self.source, shape.layout, tuple(args), addresses, alignments, images, reference)
        pin = device and str(device).lower()
        remake = partial(self._remake, pin)
        return Request(launch, shape, partition, pin, dict(self._refused), lent, lasting, remake, repeatable=repeatable)

    def _remake(self, pin: str | None, row: Row, tokens: Tokens, args: Sequence[Any]) -> Request:
        """A direct launch, with the values that it had then."""
        given = [Packed(token) if type(token) is bytes else arg for token, arg in zip(tokens, args, strict=True)]
        return self.request(row.grid.size, row.grid.local, given, row.grid.offset, None, pin)

    def _place(
        self, grid: Grid, scalars: Scalars, extents: tuple[Extent, ...], local_bytes: ByteCounts, reference: bool
    ) -> tuple[Shape, Storages]:
        storages = gather_storages(self.summary, self.edits, extents)
        sizes = local_bytes + tuple([(extent.param, extent.nbytes) for extent in extents])
        return self._shape(grid, scalars, sizes, storages.bindings, reference), storages

    def _lay_out(
        self, grid: Grid, scalars: Scalars, sizes: ByteCounts, bindings: tuple[Binding, ...], reference: bool
    ) -> Shape:
        summary = self.summary.opaque("it is the reference") if reference else self.summary
        null_pointers = dict.fromkeys(range(len(summary.params)), 0)
        layout = Layout(summary, self.edits, grid, dict(scalars), null_pointers | dict(sizes), bindings)
        with self._lock:
            self._costs = self._costs or self.launcher.common.costs.kernel(self._text, self.source.options, self.name)
            tuning = Tuning(self.launcher.common.library, self._costs.key, layout, self._coarsen)
        return Shape(layout, self._costs, tuning)
