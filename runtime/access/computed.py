"""Finds the files that an `#include` may name through macros, with the condition under which it names each.

Which of a macro's definitions holds can differ from device to device. So each definition is marked in the text,
and every file that any of them leads to is written in under a test of the marks.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable

from runtime.access.cached import expansions
from runtime.access.directives import NAME

_MOST_CASES = 1024
_MARK = "TANDEM_DEFINITION_"


class Definitions:
    """Every definition of each macro so far, whatever its branch."""

    def __init__(self, marked: Iterable[str]) -> None:
        self._known: dict[str, list[str]] = defaultdict(list)
        self._marked = frozenset(marked)
        self.tested: set[str] = set()  # the text is right only if all these were marked

    def note(self, directive: str, rest: str) -> str:
        """Takes a `define`, an `undef` or a `pragma`. Returns the lines that must follow it."""
        if directive == "pragma":
            saved = re.fullmatch(r'(push|pop)_macro\s*\(\s*"(\w+)"\s*\)', rest)
            return f'\n#pragma {saved[1]}_macro("{_MARK}{saved[2]}")' if saved and saved[2] in self._marked else ""
        if not (name := NAME.match(rest)):
            return ""
        if directive == "define" and rest not in self._known[name[0]]:
            self._known[name[0]].append(rest)
        if name[0] not in self._marked:
            return ""
        number = self._known[name[0]].index(rest) + 1 if directive == "define" else 0
        return f"\n#undef {_MARK}{name[0]}\n#define {_MARK}{name[0]} {number}"

    def only_file(self, operand: str) -> str:
        """The quoted name, if the operand is a macro that can stand for nothing else."""
        known = self._known.get(operand, ())
        named = re.fullmatch(r'\w+\s+("[^"]+"|<[^>]+>)', known[0]) if len(known) == 1 else None
        return named[1] if named else ""

    def cases(self, operand: str) -> dict[str, str]:
        """What the operand may expand to, each with an `#if` condition. Nothing if there are too many ways."""
        names = self._reached([operand])
        while math.prod(counts := [len(self._known[name]) + 1 for name in names]) <= _MOST_CASES:
            choices = [dict(zip(names, each, strict=True)) for each in itertools.product(*map(range, counts))]
            results = expansions(operand, [self._lines(choice) for choice in choices])
            if (more := self._reached([*names, *results])) != names:  # `##` has made the name of another
                names = more
                continue
            self.tested.update(names)
            tests = defaultdict(list)
            for choice, result in zip(choices, results, strict=True):
                tests[result].append(" && ".join(f"{_MARK}{name} == {number}" for name, number in choice.items()))
            return {result: " || ".join(each) for result, each in tests.items() if names}
        return {}

    def _lines(self, choice: dict[str, int]) -> str:
        return "".join(
            f"#undef {name}\n" + f"#define {self._known[name][number - 1]}\n" * bool(number)
            for name, number in choice.items()
        )

    def _reached(self, texts: list[str]) -> list[str]:
        names = set[str]()
        while texts:
            new = {name for name in NAME.findall(re.sub('"[^"]*"', "", texts.pop())) if self._known.get(name)} - names
            names |= new
            texts += [definition for name in new for definition in self._known[name]]
        return sorted(names)
