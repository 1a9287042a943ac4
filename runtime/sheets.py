"""Reads a table as a spreadsheet saves it: any usual separator, a title above the header, empty rows, stray cells."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from runtime.errors import InputError
from runtime.files import read_text

_SEPARATORS = ",;\t|"
_MOST_BYTES = 64 << 20
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_SPACES = " \u00a0\u202f'\u2019"  # between thousands, in any notation


class Notation(NamedTuple):
    """How a table writes numbers."""

    decimal: str = "."
    thousands: str = ""

    def read(self, text: str) -> float | None:
        whole = rf"\d+|[1-9]\d{{0,2}}([{_SPACES}{self.thousands}]\d{{3}})+"
        if not re.fullmatch(rf"[-+]?(({whole})([{self.decimal}]\d*)?|[{self.decimal}]\d+)([eE][-+]?\d+)?", text, re.A):
            return None
        return float(re.sub(f"[{_SPACES}{self.thousands}]", "", text).replace(",", "."))


_GROUPED = Notation(".", ","), Notation(",", ".")


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by header
    notation: Notation

    def number(self, column: str) -> float:
        """Finite and at least 0."""
        text, where = self.cells[column], f"row {self.line}, column {column}"
        if not text:
            raise InputError(f"{where}: the value is missing")
        if (value := self.notation.read(text)) is None:
            if all(each.read(text) is None for each in _GROUPED):
                raise InputError(f"{where}: {text[:40]!r} is not a number")
            problem = (
                "could be read two ways"
                if _THOUSANDS.fullmatch(text)
                else "is not a number in the notation of the others"
            )
            raise InputError(
                f"{where}: {text[:40]!r} {problem}; write decimals with a point, and thousands with nothing"
            )
        if not 0 <= value < 1e100:
            raise InputError(f"{where}: {text[:40]} is {'negative' if value < 0 else 'too large'}")
        return value


def read_sheet(path: Path, is_known: Callable[[str], object], wanted: str) -> tuple[list[str], list[Row]]:
    """The headers and the rows. The header is the row with the most names that are known.

    A name is in lower case, with its unit turned into a suffix: `Time (ms)` and `Time Ms` are `time_ms`.
    """
    text = read_text(path, most_bytes=_MOST_BYTES)
    top = "\n".join(text.splitlines()[:50])
    try:
        scores = {
            (separator, line): sum(bool(is_known(_name(cell))) for cell in cells)
            for separator in _SEPARATORS
            for line, cells in _lines(top, separator)
        }
        if not any(scores.values()):
            raise InputError(f"{path}: no row is a header with {wanted}")
        separator, header = max(scores, key=scores.__getitem__)
        (_, names), *lines = [each for each in _lines(text, separator) if each[0] >= header]
    except csv.Error as error:
        raise InputError(f"{path}: {error}") from None
    names = list(map(_name, names))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}: row {header}: there are two columns {twice[0]}")
    notation, rows = _notation([cell for _, cells in lines for cell in cells]), []
    for line, cells in lines:
        if separator == "," and any(re.fullmatch(r"[\d.]+", cell) for cell in cells[len(names) :]):
            raise InputError(
                f"{path}: row {line} has more numbers than the header has cells; write decimals with a point"
            )
        named = {name: cell for name, cell in zip(names, cells + [""] * len(names), strict=False) if name}
        if any(named.values()):
            rows.append(Row(line, named, notation))
    return [name for name in names if name], rows


def _name(cell: str) -> str:
    name = re.sub(r"\s*[(\[](\w+)[)\]]$", r"_\1", cell.lower())
    return re.sub(r"^([a-z]\w*)(?: in |[ /-]+)([mnuµμ]?s)$", r"\1_\2", name)  # but `4 s` is four small cores


def _notation(cells: list[str]) -> Notation:
    """A mark separates thousands only if a number proves it, as 1.200,5 does, and all the others agree."""
    marked = [cell for cell in cells if re.fullmatch(rf"[-+\d.,eE{_SPACES}]+", cell)]
    commas, points = ([cell for cell in marked if mark in cell] for mark in ",.")
    for notation, grouped in zip(_GROUPED, (commas, points), strict=True):
        certain = any(notation.decimal in cell or cell.count(notation.thousands) > 1 for cell in grouped)
        if certain and all(notation.read(cell) is not None for cell in (*commas, *points)):
            return notation
    return Notation("," if not points and not all(map(_THOUSANDS.fullmatch, commas)) else ".")


def _lines(text: str, separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
