"""Seeded random kernels. None has undefined behaviour: signed values stay small, and the rest is unsigned."""

import math
import os

# Raise this to search for longer.
ROUNDS = int(os.environ.get("TANDEM_TEST_ROUNDS", "1"))

HELPERS = """
typedef struct { int lo; uint hi; } Pair;
int twice(int v) { return v + v; }
int folded(int v, int limit) { if (v < 0) return -v; if (v >= limit) return limit - 1; return v; }
int group_start(uint d) { return get_group_id(d) * get_local_size(d); }
int rebuilt_id(uint d) { return group_start(d) + get_local_id(d); }
__constant int OFFSETS[3] = {-2, 0, 5};
"""


def launch(random):
    """A global size, a local size and an offset."""
    dims = random.choice([1, 1, 2, 2, 3])
    local = tuple(random.choice([1, 2, 3, 4, 8][: 6 - dims]) for _ in range(dims))
    size = tuple(width * random.randint(1, {1: 23, 2: 7, 3: 4}[dims]) for width in local)
    return size, local, tuple(random.choice([0, 0, 0, 3]) for _ in size)


class Expressions:
    def __init__(self, random, dims):
        self.random, self.dims, self.names = random, dims, []

    def leaf(self):
        pick, d = self.random.choice, self.random.randrange(self.dims)
        plain = [f"(int)get_global_id({d})"] * 5 + self.names * 4 + ["p", "q", str(self.random.randint(-3, 9))] * 2
        rare = ["get_local_id", "get_group_id", "get_num_groups", "get_global_size", "get_local_size", "rebuilt_id"]
        return pick([*plain, f"(int){pick(rare)}({d})", f"(int){pick(rare)}({d})", "(data[get_global_id(0) % 8] % 7)"])

    def number(self, depth=2):
        if depth == 0 or self.random.random() < 0.15:
            return self.leaf()
        a, b, k = self.number(depth - 1), self.number(depth - 1), self.random.choice([1, 2, 3, 4, 5, 8, 16])
        linear = [f"({a} + {b})", f"({a} - {b})", f"({a} * {k} + {b})", f"({k} * {k} - {a})", f"({a} + {k})"]
        other = [
            f"({a} / {k})", f"({a} % {k})", f"({a} >> {k % 4})", f"(int)((uint){a} << {k % 4})", f"({a} & {k - 1})",
            f"({a} & ~{k - 1})", f"({a} | {k})", f"({a} ^ {k})", f"({a} & {b})", f"({a} ^ {b})", f"min({a}, {b})",
            f"max({a}, {b})", f"clamp({a}, {k}, {k * 5})", f"(int)abs({a})", f"twice({a})", f"folded({a}, {k * 4})",
            f"({a} % 50 * ({b} % 9))", f"({a} / ((int)abs({b}) + 1))", f"({a} % ((int)abs({b}) + 1))", f"(-({a}))",
            f"(~{a})", f"(int)(uchar)({a} * {k})", f"(int)(char)({a} * {k})", f"(int)((uint){a} % {k * 7}u)",
            f"(int)((uint){a} * 4294967295u + {k * 9})", f"(int)(((uint){a} * 2654435761u) >> 26)",
            f"(int)((size_t){a} - {k} + {b})", f"(int)min((uint){a}, {k * 6}u)", f"mad24({a} % 99, {k}, {b})",
            f"({self.condition(depth - 1)} ? {a} : {b})", f"({self.condition(depth - 1)})",
            f"OFFSETS[(uint){a} % 3]", f"select({a}, {b}, {self.leaf()})",
        ]  # fmt: skip
        return self.random.choice(linear if self.random.random() < 0.6 else other)

    def condition(self, depth=1):
        a, b = self.number(depth), self.number(max(0, depth - 1))
        op = self.random.choice(["<", "<", "<", "<=", ">", ">=", "==", "!="])
        simple = self.random.choice([f"{a} {op} {b}"] * 4 + [f"(uint){a} {op} (uint){b}", f"({a} & 1)"])
        if depth and self.random.random() < 0.3:
            return self.random.choice(["({}) && ({})", "({}) || ({})", "!(({}) && ({}))"]).format(
                simple, self.condition(0)
            )
        return simple

    def line(self):
        """True in one column, row or plane."""
        d = self.random.randrange(self.dims)
        return f"get_global_id({d}) - get_global_offset({d}) == {self.random.choice([0, 0, 0, 1])}"


def statements(random, terms, touch, depth=3, in_loop=False):
    """Arbitrary control flow around calls of `touch`."""
    outer, lines = list(terms.names), []
    for _ in range(random.randint(1, 3)):
        v, step = f"v{len(terms.names)}", random.choice([1, 1, 2, 3, 7])
        kinds = (
            ["touch"] * 3
            + ["let", "assign", "leave", "aggregate", "line"]
            + ["if", "if", "for", "for", "while", "switch"] * bool(depth)
        )

        def inner(loop=in_loop):
            return "{ " + statements(random, terms, touch, depth - 1, loop) + " }"

        match random.choice(kinds):
            case "touch":
                lines.append(touch())
            case "line":
                lines.append(f"if ({terms.line()}) {{ {touch()} }} else {{ {touch()} {touch()} }}")
            case "let":
                lines.append(
                    f"int {v} = {terms.number()} % 500;" if random.random() < 0.2 else f"int {v} = {terms.number(1)};"
                )
                terms.names.append(v)
            case "aggregate":
                a, b = terms.number(1), terms.number(1)
                lines.append(random.choice([
                    f"int2 t{v} = (int2)({a}, {b}); t{v} += (int2)(1, 2); int {v} = t{v}.y;",
                    f"int2 t{v} = (int2)({a}, {b}); t{v} = t{v}.yx; int {v} = t{v}.x;",
                    f"Pair t{v} = {{{a}, 3}}; t{v}.hi += {b}; int {v} = t{v}.lo + t{v}.hi;",
                    f"int {v} = {a}; int *t{v} = &{v}; *t{v} += {b};",
                ]))  # fmt: skip
                terms.names.append(v)
            case "assign":
                lines.append(random.choice([f"s += {step};", "s--;", f"s = {terms.number(1)} % 90;", "s /= 2;"]))
            case "leave":
                lines.append(
                    f"if ({terms.condition()}) {random.choice(['return', 'break', 'continue'][: 3 if in_loop else 1])};"
                )
            case "if":
                lines.append(
                    f"if ({terms.condition()}) {inner()}" + (f" else {inner()}" if random.random() < 0.5 else "")
                )
            case "switch":
                lines.append(
                    f"switch ({terms.leaf()} & 3) {{ case 0: {inner()} break; case 1: {inner()} default: {inner()} }}"
                )
            case kind:
                first, limit = (
                    terms.leaf(),
                    f"min({terms.number(1)}, 12)" if random.random() < 0.3 else random.choice(["p", "q", "9"]),
                )
                first = "p" if first == "s" else first  # the body may change s, and the loop must end
                terms.names.append(v)
                if kind == "while":
                    lines.append(
                        f"int {v} = {first} - 1; "
                        + random.choice(
                            ["while (({0} += {1}) < {2}) {3}", "do {3} while (({0} += {1}) < {2});"]
                        ).format(v, step, limit, inner(True))
                    )
                    continue
                lines.append(random.choice([
                    f"for (int {v} = {first}; {v} < {limit}; {v} += {step})",
                    f"for (int {v} = {limit}; {v} >= {first}; {v} -= {step})",
                    f"for (int {v} = 0; {v} != {step}; {v}++)",
                    f"for (int {v} = {first}; {v} < {limit}; {v}++, s += {step})",
                    f"for (int {v} = 0; {v} < {limit} && {v} != {first}; {v}++, s += 2)",
                    f"for (int {v} = 1; {v} < {limit}; {v} *= 2)",
                ]) + inner(True))  # fmt: skip
                terms.names.pop()
    terms.names[:] = outer
    return "\n".join(lines)


def arbitrary(random, dims):
    """A kernel's body that calls TOUCH on any elements at all."""
    terms = Expressions(random, dims)
    first = f"int s = {terms.leaf()};\n"
    terms.names.append("s")
    body = statements(random, terms, lambda: f"TOUCH({terms.number()});", random.randint(0, 2))
    return first + body


def race_free(random, name, size):
    """A kernel whose work-items each write their own cells of `out`, and the elements that it needs."""
    dims, total, cells = len(size), math.prod(size), random.choice([1, 1, 2, 4])
    terms = Expressions(random, dims)
    order = random.sample(range(dims), dims)
    pad = random.choice([0, 0, 1, 5])
    linear, count = "0", 1
    for d in order:
        position = random.choice([f"(get_global_id({d}) - get_global_offset({d}))", f"rebuilt_id({d})"])
        linear, count = f"({linear}) * (get_global_size({d}) + {pad}) + {position}", count * (size[d] + pad)
    count += count % 2
    own = random.choice(
        [
            "id",
            "id",
            "id",
            f"{count - 1} - id",
            "id ^ 1",
            f"(id + p) % {count}",
            "order[id]",
            f"id % 2 * {count // 2} + id / 2",
        ]
    )
    blocked = random.random() < 0.7
    where = f"mine * {cells} + {{}}" if blocked else f"{{}} * {count} + mine"

    def read():
        index = terms.number()
        return random.choice([
            f"if ((uint){index} < {total}) h = h * 31 + in[{index}];",
            f"h = h * 31 + in[clamp({index}, 0, {total - 1})];",
            f"h ^= (in + {total})[-1 - (long)((uint){index} % {total})];",
        ])  # fmt: skip

    def write():
        cell = random.randrange(cells)
        choices = [
            f"out[{where.format(cell)}] = h;", f"out[{where.format(cell)}] += h;",
            f"for (int c = 0; c < {cells}; c++) out[{where.format('c')}] = h + c;",
            f"((__global uchar *)&out[{where.format(cell)}])[1] = h;",
        ]  # fmt: skip
        if blocked and cells == 4:
            choices += [
                "vstore4((uint4)(h), mine, out);",
                "((__global uint4 *)out)[mine].yw = h;",
                "vstore3((uint3)(h), 0, out + 4 * mine);",
            ]
        return random.choice(choices)

    first = f"int id = {linear}, mine = {own}, s = 1; uint h = id;"
    terms.names += ["s", "id"]
    if random.random() < 0.5:  # one line of the grid fills other cells than the rest
        sides = (random.sample(range(cells), random.randint(1, cells)) for _ in range(2))
        one, rest = (" ".join(f"out[{where.format(cell)}] = h + {cell};" for cell in side) for side in sides)
        first += f"\nif ({terms.line()}) {{ {one} }} else {{ {rest} }}"
    body = statements(random, terms, lambda: read() + (write() if random.random() < 0.6 else ""), random.randint(0, 2))
    signature = (
        "__global const uint *in, __global uint *out, __global const int *order, __global const int *data, int p, int q"
    )
    return (
        f"__kernel void {name}({signature})\n{{\n{first}\n{body}\n{write() if random.random() < 0.6 else ''}\n}}\n",
        count,
        cells,
    )
