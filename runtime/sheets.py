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


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by header
    decimal_comma: bool  # may be used

    def number(self, column: str) -> float:
        """Finite and at least 0."""
        text, where = self.cells[column], f"row {self.line}, column {column}"
        if not text:
            raise InputError(f"{where}: the value is missing")
        plain = text.replace(",", ".") if self.decimal_comma else text
        if _THOUSANDS.fullmatch(text) and not self.decimal_comma:
            raise InputError(
                f"{where}: {text!r} could be read two ways; write decimals with a point, and thousands with nothing"
            )
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", plain, re.ASCII | re.IGNORECASE):
            raise InputError(f"{where}: {text[:40]!r} is not a number")
        if not 0 <= (value := float(plain)) < 1e100:
            raise InputError(f"{where}: {text[:40]} is {'negative' if value < 0 else 'too large'}")
        return value


def read_sheet(path: Path, is_known: Callable[[str], object], wanted: str) -> tuple[list[str], list[Row]]:
    """The headers and the rows. The header is the row with the most names that are known.

    A name is in lower case, with a unit in brackets turned into a suffix: `Time (ms)` is `time_ms`.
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
    numbers = [cell for _, cells in lines for cell in cells if re.fullmatch(r"[-+\d.,eE]+", cell)]
    commas = any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in numbers)
    decimal_comma, rows = commas and not any("." in cell for cell in numbers), []
    for line, cells in lines:
        if separator == "," and any(re.fullmatch(r"[\d.]+", cell) for cell in cells[len(names) :]):
            raise InputError(
                f"{path}: row {line} has more numbers than the header has cells; write decimals with a point"
            )
        named = {name: cell for name, cell in zip(names, cells + [""] * len(names), strict=False) if name}
        if any(named.values()):
            rows.append(Row(line, named, decimal_comma))
    return [name for name in names if name], rows


def _name(cell: str) -> str:
    return re.sub(r"\s*[(\[](\w+)[)\]]$", r"_\1", cell.lower())


def _lines(text: str, separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
