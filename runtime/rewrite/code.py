"""A kernel and its helpers with the user's macros expanded, so that each node of their trees is a stretch of text."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache

from runtime.access import libclang
from runtime.access.cached import Reading
from runtime.access.directives import NAME, Directive, code_only, directives
from runtime.access.prelude import NUMBER_TYPES
from runtime.access.reader import NOT_ASCII, Parsed, expanded, parsed
from runtime.access.syntax import UNFOLLOWED, Function, Node, NotUnderstood, Tree, reached
from runtime.access.transform import NotEditable, spliced

Span = tuple[int, int]
Edits = dict[Span, str]

UNROLL = re.compile(r"__attribute__\(\(opencl_unroll_hint(?:\((\d+)\))?\)\)\s*")
PACKING = re.compile(r"#\s*pragma\s+pack\b")
_UNROLL_BEFORE = re.compile(UNROLL.pattern + "$")
_UNROLL_OPERATOR = re.compile(r'\b_Pragma\s*\(\s*"((?:no)?unroll[^"]*)"\s*\)')
_CLOSING = re.compile(r"\s*\)")
_FLOATING_PRAGMA = re.compile(r"(OPENCL|STDC)\s+FP_|clang\s+fp|float_control")
_ODD = re.compile(r"\b(_Pragma|__COUNTER__|__func__|__(PRETTY_)?FUNCTION__|_*asm_*|_*typeof_*|printf|__label__)\b")
_STEPS = ("pre+", "pre-", "post+", "post-")


class Unfit(Exception):
    """The kernel cannot be rewritten that way. It holds the reason."""


class Code:
    """The `text` has the helpers, then the kernel. It follows the `context`, which has the source's other parts."""

    def __init__(self, parser: libclang.Parser, context: str, text: str, name: str) -> None:
        self.parser, self.context, self.text = parser, context, text
        self._start = len(context.encode())
        self._unit = parser.parse(context + text)
        if error := libclang.first_error(self._unit):
            raise Unfit(f"it does not parse once it is edited ({error})")
        found = [each for each in libclang.functions(self._unit) if each.name == name and each.is_definition]
        if not found:
            raise Unfit("its macros cannot be expanded")
        try:
            self.kernel = Tree(context + text).function(found[-1].cursor)
        except NotUnderstood as problem:
            raise Unfit(str(problem)) from None
        *self.helpers, _ = reached(self.kernel)

    def edited(self, edits: Edits, declarations: str = "") -> "Code":
        """The `declarations` join the context."""
        return Code(
            self.parser, self.context + declarations, self.spliced((0, len(self.text)), edits), self.kernel.name
        )

    def span(self, node: Node | Function) -> Span:
        extent = node.cursor.extent
        return extent.start.offset - self._start, extent.end.offset - self._start

    def name_span(self, named: Node | Function) -> Span:
        return (start := named.cursor.location.offset - self._start), start + len(named.cursor.spelling)

    def bracketed_span(self, node: Node) -> Span:
        """Of a statement or a loop's clause, with any parentheses around it."""
        start, stop = self.span(node)
        while (closing := _CLOSING.match(self.text, stop)) and (before := self.text[:start].rstrip()).endswith("("):
            start, stop = len(before) - 1, closing.end()
        return start, stop

    def statement_span(self, node: Node) -> Span:
        """With a loop's wish to be unrolled, and with its semicolon."""
        start, stop = self.bracketed_span(node)
        if hint := _UNROLL_BEFORE.search(self.text, max(0, start - 64), start):
            start = hint.start()
        while node.kind in ("if", "for", "switch", "case"):
            node = node.children[-1]
        return start, stop if node.kind == "block" else self.text.index(";", stop) + 1

    def spliced(self, span: Span, edits: Edits | None = None) -> str:
        """The edits lie within the span, and apart."""
        first, end = span
        own = [(start - first, stop - first, new) for (start, stop), new in (edits or {}).items()]
        if any(start < 0 or stop > end - first for start, stop, _ in own):
            raise NotEditable
        return spliced(self.text[first:end].encode(), own)

    def of(self, node: Node) -> str:
        return self.spliced(self.span(node))

    def mentions(self, span: Span) -> list[tuple[Span, Node]]:
        """Names of the kernel's variables, with their declarations. The tree lacks those in types and labels."""
        first, end = (bisect_left(self._mentions, each, key=lambda mention: mention[0][0]) for each in span)
        return self._mentions[first:end]

    @cached_property
    def _mentions(self) -> list[tuple[Span, Node]]:
        nodes = (*self.kernel.params, *self.kernel.body.walk())
        declared = {node.cursor.data[0]: node for node in nodes if node.kind == "declare"}
        found, waiting = dict[Span, Node](), [self.kernel.body.cursor]
        while waiting:
            waiting += libclang.children(cursor := waiting.pop())
            if cursor.kind.name in ("VAR_DECL", "DECL_REF_EXPR") and (own := declared.get(cursor.referenced.data[0])):
                found[self.name_span(replace(own, cursor=cursor))] = own
        return sorted(found.items())

    def calls(self) -> Iterator[Node]:
        """Of built-in functions, in the helpers too."""
        return builtin_calls(self.kernel.body)


def builtin_calls(node: Node) -> Iterator[Node]:
    for each in node.walk():
        if each.kind == "call":
            yield from builtin_calls(each.function.body) if each.function else [each]


def target(node: Node) -> Node | None:
    """What the node assigns to, if anything."""
    assigns = node.kind == "update" or (node.kind in ("binary", "unary") and node.op in ("=", *_STEPS))
    return node.children[0] if assigns else None


def assigned(nodes: Iterable[Node]) -> set[int]:
    """The private variables that are declared or assigned to by name."""
    roots = {
        each.number if each.kind == "declare" else place.root() if (place := target(each)) else None
        for node in nodes
        for each in node.walk()
    }
    return {root for root in roots if root is not None and root != UNFOLLOWED}


def pointed_at(body: Node) -> set[int]:
    """The private variables that are arrays, hold some, or have their address taken."""
    roots = set()
    for node in body.walk():
        if node.type.kind == "array":
            roots.add(node.number if node.kind == "declare" else node.root())
        elif (node.kind, node.op) == ("unary", "&"):
            roots.add(node.children[0].root())
    return {root for root in roots if root is not None and root != UNFOLLOWED}


def stores(node: Node) -> bool:
    """Whether it may change anything but the variables that it names."""
    for each in node.walk():
        if (place := target(each)) and place.root() in (None, UNFOLLOWED):
            return True
        if each.kind == "call" and (stores(each.function.body) if each.function else _is_given_memory(each)):
            return True
    return False


def _is_given_memory(call: Node) -> bool:
    return not call.op.startswith("vload") and any(each.type.kind in ("pointer", "array") for each in call.children)


def loads(node: Node) -> bool:
    """Whether this very node reads or names memory."""
    return node.kind == "index" or (node.kind, node.op) == ("unary", "*") or node.op.startswith("vload")


def uncast(node: Node) -> Node:
    """Without the conversions that the compiler has put in."""
    while node.kind == "cast" and node.cursor.kind.name == "UNEXPOSED_EXPR":
        node = node.children[0]
    return node


def clauses(loop: Node) -> list[Node | None]:
    """The start, test and step of a `for` or `while` loop."""
    return [None if each.cursor is loop.cursor else each for each in loop.children[:3]]


def floating_pragmas(text: str) -> list[int]:
    return [each.start for each in directives(code_only(text)) if _FLOATING_PRAGMA.match(each.rest)]


@lru_cache(maxsize=32)
def without_macros(reading: Reading, name: str) -> Code:
    """Of a kernel that is understood. The context's functions, if any are left, get other names."""
    source, text = parsed(*reading), reading[0]
    functions, encoded = reached(source.tree.function(source.kernels[name])), text.encode()
    extents = dict.fromkeys((each.cursor.extent.start.offset, each.cursor.extent.end.offset) for each in functions)
    spans = [(len(encoded[:start].decode()), len(encoded[:stop].decode())) for start, stop in extents]
    first = len(encoded[: source.functions[0].offsets[1]].decode())
    if any(start > first for start in floating_pragmas(text)):
        raise Unfit("its pragmas for floating point do not all come first")
    pieces = [piece for span in spans for piece in _between_definitions(source.code, span)]
    own = "\n".join(expanded(reading, _without_pragmas(source.code), pieces))
    own = _UNROLL_OPERATOR.sub(lambda found: _hint(found[1]), own)
    if odd := _ODD.search(own) or re.search(r"\b_Pragma\b", _UNROLL_OPERATOR.sub("", source.code)):
        raise Unfit(f"it has {odd[0]}")
    if PACKING.search(source.code) and re.search(r"\b(struct|union)\b\s*(__attribute__|\w*\s*\{)", own):
        raise Unfit("a function defines a struct, which `#pragma pack` may change")
    if NOT_ASCII in own or not own.isascii():
        raise Unfit("its code is not all ASCII")
    parser = source.parser._replace(prelude=source.parser.prelude + _reinterpretations(own))
    code = Code(parser, _context(source), own, name)
    # Expanding can join two tokens.
    if [_outline(each.body) for each in functions] != [_outline(each.body) for each in (*code.helpers, code.kernel)]:
        raise Unfit("its macros cannot be expanded")
    return code


def _changes_macro(directive: Directive) -> bool:
    restores = directive.name == "pragma" and directive.rest.startswith(("push_macro", "pop_macro"))
    return restores or directive.name in ("define", "undef")


def _between_definitions(code: str, span: Span) -> list[Span]:
    """A macro that is defined within a stretch would reach back to that stretch's start."""
    start, stop = span
    cuts = [each for each in directives(code) if _changes_macro(each) and start < each.start < stop]
    return list(zip([start, *(each.stop for each in cuts)], [*(each.start for each in cuts), stop], strict=True))


def _context(source: Parsed) -> str:
    """It leaves the macros as it finds them: the compiler has its own, and another source may follow."""
    rest = source.editor.without_functions()
    left = sorted({each.name for each in source.functions if rest == source.text or not each.is_definition})
    changes = [each for each in directives(source.code) if each.name in ("define", "undef")]
    changed = sorted({*left, *(found[0] for each in changes if (found := NAME.match(each.rest)))})
    restored = [name for name in changed if name not in source.names]
    lines = [f'#pragma push_macro("{name}")' for name in restored]
    lines += [*(f"#define {name} tandem_plain_{name}" for name in left), rest, *(f"#undef {name}" for name in changed)]
    return "\n".join([*lines, *(f'#pragma pop_macro("{name}")' for name in restored), ""])


def _without_pragmas(code: str) -> list[tuple[int, int, str]]:
    """A macro's argument can hold none. A wish to unroll becomes an attribute."""
    pragmas = [each for each in directives(code) if each.name == "pragma" and not _changes_macro(each)]
    return [(each.start, each.stop, _hint(each.rest)) for each in pragmas]


def _hint(pragma: str) -> str:
    unroll = re.fullmatch(r"unroll\s*(?:\(?\s*([1-9]\d*)\s*\)?)?", pragma)
    return f"__attribute__((opencl_unroll_hint{f'({unroll[1]})' if unroll[1] else ''}))" if unroll else ""


def _reinterpretations(text: str) -> str:
    """Functions in place of the prelude's macros, whose arguments would have no place of their own in the text."""
    return "".join(
        f"#undef as_{name}\n"
        + "".join(f"{name} __attribute__((overloadable)) as_{name}({each});\n" for each in NUMBER_TYPES)
        for name in sorted(set(re.findall(r"\bas_(\w+)", text)) & set(NUMBER_TYPES))
    )


def _outline(body: Node) -> list[object]:
    """Its operators and constants, but for the way in which the prelude spells a reinterpretation."""
    ignored = {("binary", ","), ("unary", "+")}
    return [
        (node.kind, node.op, node.number if node.kind == "constant" else None)
        for node in body.walk()
        if node.kind != "cast" and (node.kind, node.op) not in ignored and not re.match("(tandem_)?as_", node.op)
    ]
