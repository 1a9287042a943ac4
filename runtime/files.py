"""Reading users' text files, and writing files so that none is ever seen half-written."""

import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from runtime.errors import InputError


class NotWritten(OSError):
    """Names the file."""


def to_json(document: object) -> bytes:
    import msgspec  # which `--help` can do without

    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def read_text(path: Path, errors: str = "strict", most_bytes: float = math.inf) -> str:
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is over the limit of {most_bytes / 2**20:g} MiB")
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


@contextmanager
def ignoring_io_errors() -> Iterator[None]:
    """But not what a signal's handler raises, such as TimeoutError, which is an OSError with no number."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise


@contextmanager
def locking(folder: Path) -> Iterator[None]:
    """Against other processes, on systems that can lock a folder."""
    try:
        import fcntl
    except ImportError:
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    path = path.resolve()  # a link stays one
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
        if path.exists():  # or a power cut could leave neither the old contents nor the new
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        if isinstance(error, NotWritten):
            raise
        raise NotWritten(f"cannot write {path}: {error.strerror or error}; any earlier file is as it was") from None
    finally:
        with suppress(OSError):
            draft.unlink()
