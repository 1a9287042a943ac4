"""Tables, and how a terminal shows them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.console import Console

_WIDE, _FOLDED = 200, 7


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    numeric: Sequence[str] = ()
    title: str = ""
    legend: str = ""


def plain_console(width: int | None = None) -> "Console":
    """Names come from users' files, so nothing in them is markup. A pipe gets unwrapped lines."""
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if width or not console.is_terminal:
        console.width = width or _WIDE
    return console


def show(*parts: Table | str) -> None:
    from rich import box
    from rich.table import Table as Grid

    console = plain_console()
    for part in parts:
        if isinstance(part, str):
            console.print(part)
        elif part.rows:
            grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for header in part.headers:
                grid.add_column(header, justify="right" if header in part.numeric else "left", overflow="fold")
            for row in part.rows:
                grid.add_row(*map(str, row))
            if part.title:
                console.print(f"\n{part.title}", style="bold")
            # Folding many columns into a narrow terminal would break numbers across lines.
            (plain_console(_WIDE) if len(part.headers) > _FOLDED else console).print(grid, soft_wrap=False)
            if part.legend:
                console.print(part.legend, style="dim", soft_wrap=False, width=min(console.width, 120))


def notes(texts: Iterable[str]) -> list[str]:
    return [f"note: {text}" for text in texts]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


def milliseconds(seconds: float | None) -> str:
    return (
        ""
        if seconds is None
        else f"{seconds * 1e3:.{4 if seconds < 1e-5 else 3 if seconds < 1e-3 else 2 if seconds < 0.1 else 0}f}"
    )


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.{int(0 < share < 0.1)}%}"


def giga(rate: float | None) -> str:
    return "" if rate is None else f"{rate / 1e9:,.{2 if rate < 1e10 else 0}f}"


def size(nbytes: int) -> str:
    power = min(3, max(0, (nbytes.bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def dimensions(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))
