"""Has one work-item do the work of several, its lanes, with their loops merged so that they share loads.

Any interleaving of race-free work-items gives the same result. So a statement is written once for each lane that it
can differ in, and a loop or branch that all lanes take alike is written once, around such statements.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from runtime.access.syntax import UNFOLLOWED, Node, jumps
from runtime.rewrite import work_items
from runtime.rewrite.code import Code, Edits, Unfit, assigned, builtin_calls, clauses, pointed_at, stores, uncast
from runtime.rewrite.recipe import Triple

Dimensions = frozenset[int]  # along which something can differ between lanes
Lane = tuple[int, ...]

_FIRST: Lane = (0, 0, 0)
_LOOP_WEIGHT = 1000


class _Divergence(Exception):
    """Lanes may leave a loop, or the kernel, at different times."""

    def __init__(self, returns: bool) -> None:
        self.returns = returns


def synchronises(node: Node) -> bool:
    return any("barrier" in call.op for call in builtin_calls(node))


class Jam:
    """The lanes' coordinates must have been declared: `tandem_1_3` is that of the fourth along the second dimension."""

    def __init__(
        self, code: Code, factors: Triple, prefix: str, leave: str, start_over: str = "", label: str = ""
    ) -> None:
        """`leave` is a statement that ends all lanes. `start_over`, if given, has them run one by one instead.

        The names of the helpers begin with the `prefix`, and those of its own labels with `label`.
        """
        self._code, self._factors, self._prefix, self._leave = code, factors, prefix, leave
        self._start_over, self._all = start_over, frozenset(dim for dim in range(3) if factors[dim] > 1)
        self._varies = dict.fromkeys(pointed_at(code.kernel.body), self._all)  # by variable
        self._has_stored = False
        self._label = label

    def lines(self, arguments: Mapping[int, str]) -> list[str]:
        """The kernel's body. `arguments` has what each parameter starts as."""
        while True:
            before, self._has_stored = dict(self._varies), False
            lines = self._parameters(arguments) + self._body()
            if before == self._varies:
                return lines

    def _parameters(self, arguments: Mapping[int, str]) -> list[str]:
        params = self._code.kernel.params
        return [
            f"{declaration(self._code, params[index], self._name(params[index], lane))} = {value};"
            for index, value in arguments.items()
            for lane in self._lanes(self._varies.get(params[index].number, frozenset()))
        ]

    def _body(self) -> list[str]:
        lines, statements = [], self._code.kernel.body.children
        for position, statement in enumerate(statements):
            try:
                lines += self._statement(statement, in_loop=False)
            except _Divergence:
                return lines + self._one_by_one(statements[position:])
        return lines

    def _one_by_one(self, statements: Sequence[Node]) -> list[str]:
        """The kernel's last, which each lane may return from."""
        lines = []
        for number, lane in enumerate(self._replicas(statements, self._all)):
            label = f"{self._label}{number}"
            own = [self._text(each, lane, f"goto {label}") for each in statements]
            lines += ["{", *own, "}", f"{label}:;"]
        return lines

    def _statement(self, node: Node, in_loop: bool) -> list[str]:
        kind = node.cursor.kind.name
        if kind == "COMPOUND_STMT":
            return ["{", *(line for each in node.children for line in self._statement(each, in_loop)), "}"]
        if kind == "DECL_STMT" and node.children[1:] and all(map(_is_plain_number, node.children)):
            return [line for each in node.children for line in self._declared_alone(each)]
        if node.kind == "if" and (lines := self._branch(node, in_loop)):
            return lines
        if node.kind == "for" and (lines := self._loop(node)):
            return lines
        if node.kind == "do" and synchronises(node) and not self._dimensions(test := node.children[1]):
            self._has_stored |= stores(node)
            return ["do", *self._block(node.children[0], in_loop=True), f"while ({self._expression(test, _FIRST)});"]
        dimensions = self._dimensions(node)
        if dimensions and (leaving := jumps(node)):
            raise _Divergence("return" in leaving)
        return [self._text(node, lane, self._leave) for lane in self._replicas([node], dimensions)]

    def _declared_alone(self, node: Node) -> list[str]:
        """So that `int i = get_global_id(0), k;` does not give each lane a `k`."""
        span = self._code.name_span(node)[0], self._code.span(node)[1]
        kind = "const " * node.cursor.type.is_const_qualified() + node.type.name
        return [
            f"{kind} {self._code.spliced(span, self._edits(node, lane))};"
            for lane in self._replicas([node], self._dimensions(node))
        ]

    def _branch(self, node: Node, in_loop: bool) -> list[str]:
        test, *sides = node.children
        if not (dimensions := self._dimensions(test)):
            first, *other = (self._block(side, in_loop) for side in sides)
            return [f"if ({self._expression(test, _FIRST)})", *first, *(["else", *other[0]] if other else [])]
        if not self._start_over or self._has_stored or in_loop or stores(test) or assigned([test]):
            return []
        # Nothing has been done that can be seen, so lanes that do not all take the main way can start over.
        holds = _weight(sides[0]) >= (_weight(sides[1]) if sides[1:] else 0)
        strays = " || ".join(f"{'!' * holds}({self._expression(test, lane)})" for lane in self._lanes(dimensions))
        main = sides[:1] if holds else sides[1:]
        return [f"if ({strays}) {self._start_over};", *(line for side in main for line in self._block(side, in_loop))]

    def _loop(self, node: Node) -> list[str]:
        header = clauses(node)
        if any(self._dimensions(each) for each in header if each):
            return self._in_step(node, *header)
        self._has_stored |= stores(node)
        try:
            body = self._block(node.children[3], in_loop=True)
        except _Divergence as divergence:
            if divergence.returns:
                raise
            return []
        hint = self._code.spliced((self._code.statement_span(node)[0], self._code.span(node)[0]))
        start, test, step = (self._expression(each, _FIRST).removesuffix(";") if each else "" for each in header)
        return [f"{hint}for ({start}; {test}; {step})", *body]

    def _in_step(self, node: Node, start: Node | None, test: Node | None, step: Node | None) -> list[str]:
        """A loop that lanes make more or fewer rounds of: together while all go on, and then each by itself."""
        body = node.children[3]
        if not test or assigned([test]) or stores(test) or jumps(body) or (step and stores(step)):
            return []
        lanes = self._replicas([node], self._dimensions(node))
        for variable in assigned([start] if start else []):
            self._varies[variable] = self._dimensions(node) | self._varies.get(variable, frozenset())
        if start and start.kind == "block":
            lines = self._statement(start, in_loop=True)
        else:
            lines = [f"{self._expression(start, lane)};" for lane in lanes] if start else []
        tests = [f"({self._expression(test, lane)})" for lane in lanes]
        steps = [self._expression(step, lane) for lane in lanes] if step else []
        lines += [f"for (; {' && '.join(dict.fromkeys(tests))}; {', '.join(steps)})", *self._block(body, in_loop=True)]
        for number, lane in enumerate(lanes):
            lines.append(f"for (; {tests[number]}; {steps[number] if step else ''}) {self._text(body, lane, '')}")
        return ["{", *lines, "}"]

    def _block(self, node: Node, in_loop: bool) -> list[str]:
        lines = self._statement(node, in_loop)
        return lines if node.cursor.kind.name == "COMPOUND_STMT" else ["{", *lines, "}"]

    def _dimensions(self, node: Node) -> Dimensions:
        if stores(node) or any(map(_points_at_literal, node.walk())):
            return self._all
        found = set[int]()
        for each in node.walk():
            if each.kind in ("variable", "declare"):
                found |= self._varies.get(each.number, frozenset())
        for call in builtin_calls(node):
            if call.op in work_items.OWN_TO_ITEM:
                asked = uncast(call.children[0]) if call.children else call
                found |= {asked.number} if asked.kind == "constant" else self._all
        return self._all & found

    def _replicas(self, nodes: Sequence[Node], dimensions: Dimensions) -> list[Lane]:
        """The lanes for which to write statements as they stand. Notes what that means for their variables."""
        if dimensions and any(map(synchronises, nodes)):
            raise Unfit("its work-items may reach a barrier in different ways")
        self._has_stored |= any(map(stores, nodes))
        # What is declared within a statement is each copy's own in any case.
        inner = {each.number for node in nodes if _has_scope(node) for each in node.walk() if each.kind == "declare"}
        for variable in assigned(nodes) - inner if dimensions else ():
            self._varies[variable] = dimensions | self._varies.get(variable, frozenset())
        return self._lanes(dimensions)

    def _lanes(self, dimensions: Iterable[int]) -> list[Lane]:
        counts = [factor if dim in dimensions else 1 for dim, factor in enumerate(self._factors)]
        return [lane[::-1] for lane in product(*map(range, reversed(counts)))]

    def _name(self, variable: Node, lane: Lane) -> str:
        own = "".join(f"_{lane[dim]}" for dim in sorted(self._varies.get(variable.number, ())))
        return str(variable.cursor.spelling) + (f"_tandem{variable.number}{own}" if own else "")

    def _edits(self, node: Node, lane: Lane) -> Edits:
        code = self._code
        start = (code.name_span if node.kind == "declare" else code.span)(node)[0]
        named = code.mentions((start, code.span(node)[1]))
        edits = {span: self._name(variable, lane) for span, variable in named if self._varies.get(variable.number)}
        place = "tandem_launch, " + ", ".join(f"tandem_{dim}_{index}" for dim, index in enumerate(lane))
        for each in node.walk():
            edits |= work_items.call_edits(code, each, self._prefix, place)
        return edits

    def _expression(self, node: Node, lane: Lane) -> str:
        return self._code.spliced(self._code.span(node), self._edits(node, lane))

    def _text(self, statement: Node, lane: Lane, leave: str) -> str:
        edits = self._edits(statement, lane)
        for each in statement.walk():
            if each.kind == "return":
                if each.children:
                    raise Unfit("it returns an expression")
                edits[self._code.span(each)] = leave
        return self._code.spliced(self._code.statement_span(statement), edits)


def declaration(code: Code, param: Node, name: str) -> str:
    """Of a variable with the type of one of the kernel's parameters."""
    (start, stop), (name_start, name_stop) = code.span(param), code.name_span(param)
    before, after = code.text[start:name_start], code.text[name_stop:stop]
    if bound := re.match(r"\s*\[[^\]]*\]", after):
        name, after = f"(*{name})", after[bound.end() :]
    return re.sub(r"\b_*restrict_*\b", "", before) + name + after


def _has_scope(statement: Node) -> bool:
    return statement.kind in ("if", "for", "do", "switch") or statement.cursor.kind.name == "COMPOUND_STMT"


def _points_at_literal(node: Node) -> bool:
    """Such as `&(Pair){0, 0}`, which is private memory without a name."""
    is_address = node.type.kind == "pointer" and (node.kind == "cast" or node.op == "&")
    return is_address and any(each.kind == "list" and each.type.kind != "vector" for each in node.walk())


def _is_plain_number(node: Node) -> bool:
    constant = "constant" in node.cursor.type.spelling
    return node.kind == "declare" and node.type.kind == "number" and node.number != UNFOLLOWED and not constant


def _weight(side: Node) -> int:
    """How likely it is to be a branch's main way."""
    loops = sum(each.kind in ("for", "do") for each in side.walk())
    return -1 if "return" in jumps(side) and not loops else _LOOP_WEIGHT * loops + sum(1 for _ in side.walk())
