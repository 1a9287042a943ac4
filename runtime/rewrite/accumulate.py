"""Keeps in a private variable the element that a loop updates again and again, as in `c[i] += a[k] * b[k]`."""

import re
from collections.abc import Collection

from runtime.access.syntax import Node, jumps
from runtime.rewrite.code import Code, Edits, assigned, clauses, loads, pointed_at, stores, target, uncast

_MOST = 8


def accumulate(code: Code, params: Collection[int]) -> Code:
    """Nothing else points at the memory of the `params`, and work-items tell each other nothing through it."""
    for number in range(_MOST):
        body = code.kernel.body
        pointers = [code.kernel.params[index].number for index in params]
        loops = [node for node in body.walk() if node.kind == "for"]
        pairs = [(loop, pointer) for pointer in pointers if _is_only_indexed(body, pointer) for loop in loops]
        if not (found := next(((loop, uses) for loop, p in pairs if (uses := _updates(code, loop, p))), None)):
            break
        code = code.edited(_kept(code, *found, f"tandem_sum{number}"))
    return code


def _elements(node: Node, pointer: int) -> list[Node]:
    return [each for each in node.walk() if each.kind == "index" and _is(each.children[0], pointer)]


def _is(node: Node, variable: int) -> bool:
    return (uncast(node).kind, uncast(node).number) == ("variable", variable)


def _is_only_indexed(body: Node, pointer: int) -> bool:
    elements = _elements(body, pointer)
    escapes = any((n.kind, n.op) == ("unary", "&") and _elements(n, pointer) for n in body.walk())
    plain = all(each.type.kind in ("number", "vector") for each in elements)
    named = sum((node.kind, node.number) == ("variable", pointer) for node in body.walk())
    return plain and not escapes and named == len(elements)


def _updates(code: Code, loop: Node, pointer: int) -> list[Node]:
    """The loop's uses of the pointer, if all are of one element, which its first round is sure to write."""
    (_, test, step), body, uses = clauses(loop), loop.children[3], _elements(loop, pointer)
    if not test or len({code.of(each) for each in uses}) != 1 or uses != _elements(body, pointer):
        return []
    if "return" in jumps(body) or stores(test) or assigned([test]) or re.search(r"\b(enum|typedef)\b", code.of(loop)):
        return []
    changing = assigned(filter(None, (step, body))) | pointed_at(code.kernel.body)
    for node in (node for use in uses for node in use.children[1].walk()):  # one name may stand for several things
        varies = node.kind == "variable" and (node.number in changing or node.number < 0)
        if varies or loads(node) or (node.kind == "call" and (node.function or not node.op.startswith("get_"))):
            return []
    for statement in body.children if body.kind == "block" else [body]:
        if target(statement) in uses:
            return uses
        if jumps(statement):
            break
    return []


def _kept(code: Code, loop: Node, uses: list[Node], name: str) -> Edits:
    (start, test, _), element, span = clauses(loop), code.of(uses[0]), code.statement_span(loop)
    assert test
    edits, first = dict.fromkeys(map(code.span, uses), name), code.of(start) if start else ""
    if start:
        edits[code.bracketed_span(start)] = ";" * first.endswith(";")
    rest = f"{uses[0].type.name} {name} = {element}; {code.spliced(span, edits)} {element} = {name};"
    return {span: f"{{ {first.removesuffix(';')}; if ({code.of(test)}) {{ {rest} }} }}"}
