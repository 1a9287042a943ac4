"""The timings on disk. SQLite lets processes add to them at once. A failure here costs only time."""

import contextlib
import math
import sqlite3
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from runtime.measure.curve import KEPT, Curve, Sample
from runtime.measure.guess import Size

VERSION = 1

_WAIT_S, _SHUNNED_S = 1, 60  # for another process's lock; and how long not to wait again after waiting in vain
_busy_s: dict[Path, float] = {}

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
_LOAD = """SELECT items, operations, group_items, crowded, seconds FROM samples WHERE curve = ?
    AND items BETWEEN 0 AND 1e30 AND operations BETWEEN 1 AND 1e200 AND seconds BETWEEN 0 AND 1e9 ORDER BY id"""
_TRIM = f"""DELETE FROM samples WHERE curve = :curve AND bin = :bin AND id NOT IN
    (SELECT id FROM samples WHERE curve = :curve AND bin = :bin ORDER BY id DESC LIMIT {KEPT})"""


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    """One transaction. A damaged file is set aside, and a later release's is left alone."""
    wait_s = _WAIT_S if time.monotonic() > _busy_s.get(path, -math.inf) + _SHUNNED_S else 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=wait_s)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                database.executescript(_SCHEMA)
            elif version != VERSION:
                raise OSError(f"{path} has version {version}")
            yield database
    except (sqlite3.DatabaseError, ValueError, TypeError) as error:
        cause = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # there is none for garbled contents
        if cause == "SQLITE_BUSY":
            _busy_s[path] = time.monotonic()
        elif cause in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            path.replace(path.with_suffix(".damaged"))
        raise OSError from error


def load(path: Path, key: str) -> tuple[list[Sample], float]:
    """A curve's samples, oldest first, and its starvation."""
    with contextlib.suppress(OSError), _opened(path) as database:
        rows = database.execute(_LOAD, [key])
        samples = [Sample(Size(float(a), int(b), int(c)), bool(d), float(e)) for a, b, c, d, e in rows]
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
