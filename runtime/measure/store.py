"""The timings on disk. SQLite lets processes add to them at once. A failure here costs only time."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from runtime.measure.curve import KEPT, Curve, Sample
from runtime.measure.guess import Size

VERSION = 1

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS samples (
    id INTEGER PRIMARY KEY, curve TEXT NOT NULL, bin TEXT NOT NULL,
    items REAL NOT NULL CHECK (items >= 0), operations REAL NOT NULL CHECK (operations >= 1),
    group_items INTEGER NOT NULL, crowded INTEGER NOT NULL, seconds REAL NOT NULL);
CREATE INDEX IF NOT EXISTS by_curve ON samples (curve, bin);
CREATE TABLE IF NOT EXISTS starvation (curve TEXT PRIMARY KEY, seconds REAL NOT NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_TRIM = f"""DELETE FROM samples WHERE curve = :curve AND bin = :bin AND id NOT IN
    (SELECT id FROM samples WHERE curve = :curve AND bin = :bin ORDER BY id DESC LIMIT {KEPT})"""


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    """One transaction. A damaged file is set aside, and a later release's is left alone."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=2)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                database.executescript(_SCHEMA)
            elif version != VERSION:
                raise OSError(f"{path} has version {version}")
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            path.replace(path.with_suffix(".damaged"))
        raise OSError from error


def load(path: Path, key: str) -> tuple[list[Sample], float]:
    """A curve's samples, oldest first, and its starvation."""
    with contextlib.suppress(OSError, TypeError, ValueError), _opened(path) as database:
        rows = database.execute(
            "SELECT items, operations, group_items, crowded, seconds FROM samples WHERE curve = ? ORDER BY id", [key]
        )
        samples = [Sample(Size(float(a), max(1, int(b)), int(c)), bool(d), float(e)) for a, b, c, d, e in rows]
        starved = database.execute("SELECT seconds FROM starvation WHERE curve = ?", [key]).fetchone()
        return samples, float(starved[0]) if starved else 0
    return [], 0


def save(path: Path, curves: Mapping[str, Curve]) -> None:
    with contextlib.suppress(OSError), _opened(path) as database:
        for key, curve in curves.items():
            database.execute("REPLACE INTO starvation VALUES (?, ?)", [key, curve.starved_s])
            if curve.forgotten:
                database.execute("DELETE FROM samples WHERE curve = ?", [key])
            unsaved, curve.unsaved, curve.forgotten = curve.unsaved, {}, False
            for bin, samples in unsaved.items():
                rows = [(key, str(bin), s.size.items, float(s.size.operations), s.size.group, *s[1:]) for s in samples]
                database.executemany("INSERT INTO samples VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", rows)
                database.execute(_TRIM, {"curve": key, "bin": str(bin)})
