"""Turns a summary's terms into linear forms, given a launch's sizes and scalar values.

Whatever is not linear becomes a new variable with bounds that are sure to hold it.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence

from runtime.access.grid import Chunk, Grid
from runtime.access.linear import INFINITE, Bounds, Domain, Empty, Form
from runtime.access.summary import Term

_RING = ("add", "sub", "mul", "shl")  # operations that commute with wrapping around
_CONDITIONS = ("lt", "le", "eq", "not", "both", "either")
_MOST_FORKS = 100  # to weigh both sides of conditions; a chain of them would take exponential time
_MANY = 1 << 62  # more iterations than any loop can run

Scalars = Mapping[int, bytes | Bounds]  # by parameter: its value, or all the values of an integer


def limits_of(dtype: str) -> Bounds:
    bits = 8 * int(dtype[1])
    return (0, (1 << bits) - 1) if dtype[0] == "u" else (-(1 << bits - 1), (1 << bits - 1) - 1)


class Evaluator:
    """The work-items of a chunk that reach one point of the kernel."""

    def __init__(
        self, terms: Sequence[Term], scalars: Scalars, grid: Grid, chunk: Chunk, smallest: Grid | None = None
    ) -> None:
        """With `smallest`, it stands for every launch whose size lies between that one's and `grid`'s."""
        self.domain = Domain()
        self.rough = False  # a smaller chunk may allow tighter bounds than narrowing this domain gives
        self._terms, self._scalars, self._grid = terms, scalars, grid
        self._local = grid.local or (1,) * len(grid.size)
        self._known: dict[object, Form] = {}  # by term; under ~term, its form before wrapping
        self._forks_left = [_MOST_FORKS]
        self._hopeful = False  # take it that nothing wraps around; for guesses that are then checked
        self._group, self._item = [], []
        self._counts: list[Form] = []  # of all the launch's groups
        self._short: list[int] = []  # the size of the chunk's last group
        for dim, ((start, stop), width) in enumerate(zip(chunk, self._local, strict=True)):
            self._group.append(self.domain.variable(start // width, (stop - 1) // width))
            self._item.append(self.domain.variable(0, width - 1))
            fewest, most = (-(-each.size[dim] // width) for each in (smallest or grid, grid))
            self._counts.append(self.domain.variable(fewest, most))
            self._short.append(stop % width or width)
            if stop % width:
                self.domain.require(self._item[dim].plus(self._group[dim], width), start, stop - 1)
            if self._counts[dim].terms:
                self.domain.require(self._counts[dim].plus(self._group[dim], -1), 1)

    @property
    def group_variables(self) -> list[int | None]:
        return [form.terms[0][0] if form.terms else None for form in self._group]

    def fork(self, afresh: bool = False) -> "Evaluator":
        """A copy. Unless it starts `afresh`, it draws on this one's allowance of further copies."""
        twin = copy.copy(self)
        twin._forks_left = [_MOST_FORKS] if afresh else self._forks_left
        twin._forks_left[0] -= 1
        twin.domain, twin._known = self.domain.copy(), self._known.copy()
        return twin

    def value(self, index: int) -> Form:
        if index not in self._known:
            form = self._known[~index] if ~index in self._known else self._unwrapped(index)
            self._known[index] = self._wrapped(form, self._terms[index].dtype)
        return self.domain.folded(self._known[index])

    def _unwrapped(self, index: int) -> Form:
        term = self._terms[index]
        op, args = term.op, term.args
        if op == "const":
            return Form(term.data[0])
        if op == "arg":
            param, offset = term.data
            if not isinstance(value := self._scalars[param], bytes):
                return self.domain.variable(*value)
            return Form(int.from_bytes(value[offset : offset + int(term.dtype[1])], "little"))
        if op == "cast":
            return self._operand(args[0]) if self._terms[args[0]].dtype[1] >= term.dtype[1] else self.value(args[0])
        if op in ("add", "sub"):
            return self._operand(args[0]).plus(self._operand(args[1]), 1 if op == "add" else -1)
        if op.startswith("get_"):
            return self._work_item(op, self.value(args[0]) if args else Form(0), term.dtype)
        if op in _CONDITIONS and self._forks_left[0] <= 0:
            return self._opaque(0, 1)
        if op in _CONDITIONS:
            return self._opaque(0 if self._possible(index, False) else 1, 1 if self._possible(index, True) else 0)
        if op == "trips":
            return self._trips(*args)
        if op == "select":
            return self._select(*args)
        if op in ("unknown", "loop"):
            low, high = term.data or limits_of(term.dtype)
            return self.domain.variable(low, high, opaque=True)
        return self._arithmetic(term, self.value(args[0]), self.value(args[-1]))

    def _operand(self, index: int) -> Form:
        """A form that equals the term modulo its type's range, and so need not be wrapped yet."""
        if index in self._known or self._terms[index].op not in ("cast", *_RING):
            return self.value(index)
        if ~index not in self._known:
            self._known[~index] = self._unwrapped(index)
        return self._known[~index]

    def _opaque(self, low: int, high: int) -> Form:
        self.rough = True
        return self.domain.variable(low, high, opaque=True)

    def _wrapped(self, form: Form, dtype: str) -> Form:
        low, high = limits_of(dtype)
        size = high - low + 1
        form = self.domain.folded(form)
        least, most = self.domain.box(form)
        if low <= least and most <= high:
            return form
        # An unsigned -1 arrives as 2**32 - 1; the coefficients nearest to zero wrap least.
        nearest = ((variable, (c + size // 2) % size - size // 2) for variable, c in form.terms)
        form = Form((form.const + size // 2) % size - size // 2, tuple(term for term in nearest if term[1]))
        if self._hopeful and form.terms:
            return form
        return form.plus(self._floor_divided(form.shifted(-low), size), -size)

    def _floor_divided(self, form: Form, divisor: int) -> Form:
        whole = Form(0, tuple((variable, c // divisor) for variable, c in form.terms if c % divisor == 0))
        rest = form.plus(whole, -divisor)
        if (rest, divisor) not in self._known:  # one variable for `i / n` and `i % n`, so that they cancel
            least, most = self.domain.range(rest)
            quotient = self.domain.variable(least // divisor, most // divisor, self.domain.is_opaque(rest))
            if quotient.terms:
                self.domain.add(rest.plus(quotient, -divisor), 0, divisor - 1)
            self._known[rest, divisor] = quotient
        return whole.plus(self._known[rest, divisor])

    def _arithmetic(self, term: Term, a: Form, b: Form) -> Form:
        op, bits = term.op, 8 * int(term.dtype[1])
        if op in ("mul", "and", "or", "xor") and not a.terms:
            a, b = b, a
        if op == "mul" and not b.terms:
            return a.times(b.const)
        if op in ("shl", "shr") and not b.terms:
            power = 1 << b.const % bits
            return a.times(power) if op == "shl" else self._floor_divided(a, power)
        (a_low, a_high), (b_low, b_high) = self.domain.range(a), self.domain.range(b)
        if op == "mul" or (op == "mul24" and min(a_low, b_low) >= -(1 << 23) and max(a_high, b_high) < 1 << 23):
            if not (a.terms and b.terms):
                return a.times(b.const) if a.terms else b.times(a.const)
            corners = [x * y for x in (a_low, a_high) for y in (b_low, b_high)]
            return self._opaque(min(corners), max(corners))
        if op in ("div", "mod") and b_low > 0:
            if not b.terms and (a_low >= 0 or a_high <= 0):  # C rounds towards zero
                sign = 1 if a_low >= 0 else -1
                quotient = self._floor_divided(a.times(sign), b.const).times(sign)
                return quotient if op == "div" else a.plus(quotient, -b.const)
            if op == "mod":
                return self._opaque(max(min(a_low, 0), 1 - b_high), min(max(a_high, 0), b_high - 1))
            return self._opaque(min(a_low // b_low, a_low // b_high), max(a_high // b_low, 0))
        if op == "shr":
            return self._opaque(min(a_low, 0), max(a_high, 0))
        if op == "shl" and min(a_low, b_low) >= 0 and b_high < bits:
            return self._opaque(a_low << b_low, a_high << b_high)
        if op in ("min", "max"):
            return self._extreme(a, b, 1 if op == "min" else -1)
        if op == "abs":
            return a if a_low >= 0 else a.times(-1) if a_high <= 0 else self._opaque(0, max(-a_low, a_high))
        if op in ("and", "or", "xor"):
            if not a.terms:
                return Form({"and": a.const & b.const, "or": a.const | b.const, "xor": a.const ^ b.const}[op])
            if a_low >= 0 and b.terms and (b_low < 0 or a_high < b_high):
                a, b, b_low, b_high = b, a, a_low, a_high
            if (result := self._bitwise(op, a, b_low, b_high, bits)) is not None:
                return result
        return self._opaque(*limits_of(term.dtype))

    def _bitwise(self, op: str, a: Form, low: int, high: int, bits: int) -> Form | None:
        """`a op b`, for some b from `low` to `high`."""
        cleared = -low % (1 << bits)
        if op == "and" and low == high and cleared and cleared & (cleared - 1) == 0:
            return self._floor_divided(a, cleared).times(cleared)
        if low < 0:
            return None
        block = 1 << high.bit_length()
        if op == "and" and not low == high == block - 1:
            return self._opaque(0, high)
        upper = self._floor_divided(a, block).times(block)
        return a.plus(upper, -1) if op == "and" else upper.plus(self._opaque(0, block - 1))

    def _extreme(self, a: Form, b: Form, sign: int) -> Form:
        """The minimum; or, with a negative `sign`, the maximum."""
        a, b = a.times(sign), b.times(sign)
        least, most = self.domain.range(a.plus(b, -1))
        if most <= 0 or least >= 0:
            return (a if most <= 0 else b).times(sign)
        low, high = map(min, self.domain.range(a), self.domain.range(b))
        result = self._opaque(low, high)
        for side in (a, b):
            self.domain.add(side.plus(result, -1), 0, INFINITE)
        return result.times(sign)

    def _select(self, condition: int, then: int, otherwise: int) -> Form:
        if self._forks_left[0] <= 0:
            return self._either([self.domain.range(self.value(index)) for index in (then, otherwise)])
        sides = {holds: (fork, index) for holds, index in ((True, then), (False, otherwise))
                 if (fork := self.assuming(condition, holds))}  # fmt: skip
        if len(sides) == 1:
            return self.value(then if True in sides else otherwise)
        ranges = []
        for fork, index in sides.values():
            with contextlib.suppress(Empty):
                ranges.append(fork.domain.range(fork.value(index)))
        return self._either(ranges)

    def _either(self, ranges: list[Bounds]) -> Form:
        if not ranges:
            raise Empty
        return self._opaque(min(low for low, _ in ranges), max(high for _, high in ranges))

    def _work_item(self, function: str, dimension: Form, dtype: str) -> Form:
        grid, local = self._grid, self._local
        position = [item.plus(group, width) for item, group, width in zip(self._item, self._group, local, strict=True)]
        if function == "get_work_dim":
            return Form(len(local))
        if function.endswith("linear_id"):
            if any(count.terms for count in self._counts[:-1]) or ("local" in function and grid.uneven):
                return self._opaque(0, math.prod(grid.size if "global" in function else local) - 1)
            ids, sizes = (position, grid.size) if "global" in function else (self._item, local)
            total = Form(0)
            for dim, each in enumerate(ids):
                total = total.plus(each, math.prod(sizes[:dim]))
            return total
        dim = dimension.const
        if dimension.terms:
            return self._opaque(*limits_of(dtype))
        if dim >= len(local):
            return Form(int(function.endswith(("size", "groups"))))
        if function == "get_local_size" and self._short[dim] < local[dim]:
            return self._opaque(self._short[dim], local[dim]) if self._group[dim].terms else Form(self._short[dim])
        return {
            "get_global_id": position[dim].shifted(grid.offset[dim]),
            "get_local_id": self._item[dim],
            "get_group_id": self._group[dim],
            "get_global_size": self._counts[dim].times(local[dim]).shifted(-(-grid.size[dim] % local[dim])),
            "get_global_offset": Form(grid.offset[dim]),
            "get_num_groups": self._counts[dim],
        }.get(function, Form(local[dim]))

    def assuming(self, condition: int, holds: bool = True, afresh: bool = False) -> "Evaluator | None":
        fork = self.fork(afresh)
        try:
            fork.assume(condition, holds)
        except Empty:
            return None
        return fork

    def _possible(self, condition: int, holds: bool) -> bool:
        return self.assuming(condition, holds) is not None

    def assume(self, condition: int, holds: bool = True) -> None:
        """Keep only the work-items for which the condition is as given. Raises Empty if none is left."""
        term = self._terms[condition]
        if term.op == "not":
            self.assume(term.args[0], not holds)
        elif term.op == "loop" and holds:
            self._enter_loop(*term.args)
        elif term.op == ("both" if holds else "either"):
            for part in term.args:
                self.assume(part, holds)
        elif term.op in ("both", "either") and self._forks_left[0] <= 0:
            self.domain.exact = False
        elif term.op in ("both", "either"):
            open_sides = [part for part in term.args if self._possible(part, holds)]
            if not open_sides:
                raise Empty
            if len(open_sides) == 1:
                self.assume(open_sides[0], holds)
            elif all(self._possible(part, not holds) for part in term.args):
                self.domain.exact, self.rough = False, True
        elif term.op in ("lt", "le", "eq"):
            gap = self.value(term.args[1]).plus(self.value(term.args[0]), -1)
            if term.op == "eq":
                self._compare_with_zero(gap, equal=holds)
            else:
                strict = term.op == "lt"
                self._require(gap if holds else gap.times(-1), int(strict == holds), INFINITE)
        else:
            self._compare_with_zero(self.value(condition), equal=not holds)

    def _compare_with_zero(self, form: Form, equal: bool) -> None:
        least, most = self.domain.range(form)
        if equal:
            self._require(form, 0, 0)
        elif self._hopeful and most - least >= _MANY:  # `i != n`, counting towards n
            self._require(form if least < -most else form.times(-1), 1, INFINITE)
        elif least >= 0 or most <= 0:
            self._require(form if least >= 0 else form.times(-1), 1, INFINITE)
        else:
            self.domain.exact = False
            self.rough |= not self.domain.is_opaque(form)

    def _require(self, form: Form, low: int, high: int) -> None:
        least, most = self.domain.range(form)
        if most < low or high < least:
            raise Empty
        if least < low or high < most:
            self.domain.exact &= not self.domain.is_opaque(form)
            self.domain.require(form, low, high)

    def _last_iteration(self, counter: int, condition: int) -> int | None:
        """Guess it as if nothing wrapped around, then check that the next one cannot run."""
        guess = self._at_iteration(counter, 0, _MANY)
        guess._hopeful = True
        try:
            guess.assume(condition)
            last = guess.domain.range(guess.value(counter))[1]
        except Empty:
            last = -1
        return None if self._at_iteration(counter, last + 1, last + 1)._possible(condition, True) else last

    def _trips(self, counter: int, condition: int) -> Form:
        """How many iterations a loop that has ended ran."""
        last = self._last_iteration(counter, condition)
        if last is not None and (last < 0 or not self._at_iteration(counter, 0, last)._possible(condition, False)):
            return Form(last + 1)
        return self._opaque(0, _MANY if last is None else last + 1)

    def _enter_loop(self, counter: int, condition: int) -> None:
        last = self._last_iteration(counter, condition)
        self._known[counter] = number = self.domain.variable(0, _MANY if last is None else last)
        variables = len(self.domain.bounds)
        # An iteration runs only if all before it passed the test. The test alone shows that
        # if it gets no easier as the count grows.
        steady = last is not None and all(self._tightens(part, number) for part in self._conjuncts(condition))
        self.assume(condition)
        self.domain.exact &= steady and len(self.domain.bounds) == variables

    def _at_iteration(self, counter: int, first: int, last: int) -> "Evaluator":
        fork = self.fork()
        fork._known[counter] = fork.domain.variable(first, last)
        return fork

    def _conjuncts(self, condition: int) -> Iterator[int]:
        term = self._terms[condition]
        if term.op == "both":
            for part in term.args:
                yield from self._conjuncts(part)
        else:
            yield condition

    def _tightens(self, condition: int, counter: Form) -> bool:
        term = self._terms[condition]
        if not counter.terms or not self._possible(condition, False):
            return True
        if term.op not in ("lt", "le"):
            return False
        slack = self.value(term.args[1]).plus(self.value(term.args[0]), -1)
        return dict(slack.terms).get(counter.terms[0][0], 0) <= 0
