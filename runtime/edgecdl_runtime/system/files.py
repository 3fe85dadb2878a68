"""Writes that survive a crash or a power cut, and one writer at a time."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from edgecdl_runtime.errors import BusyError, InputError

PathLike = str | os.PathLike[str]

OWNER_ONLY = 0o600
MAX_FILE_BYTES = 2**31  # the most that an ONNX file can hold
_PARTIAL = ".partial"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Give `path` its new content whole, or leave it as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}{_PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def rename(source: Path, path: Path) -> None:
    """Rename within a folder, so that it outlasts a power cut."""
    source.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def check_output(path: Path) -> None:
    """Refuse an output path before the work that would fill it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file to write")
    if not path.parent.is_dir():
        raise InputError(f"the folder {path.parent} does not exist; create it or write elsewhere")


def is_vacant(folder: Path) -> bool:
    """Whether it is an empty folder, or is not there yet."""
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def numbers_in(folder: Path, suffix: str) -> list[int]:
    """Return, ascending, each N for which `folder` holds the file N + `suffix`."""
    return sorted(int(path.stem) for path in folder.glob(f"*{suffix}") if path.stem.isdecimal())


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left in `folder`. Hold its lock while calling this."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        partial.unlink()


@contextmanager
def sole_writer(folder: Path, name: str = ".lock", seconds: float = 0) -> Iterator[None]:
    """Hold the folder's lock, waiting up to `seconds`. It is released if the process dies."""
    lock = FileLock(folder / name)
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        raise BusyError(
            f"another edgecdl process is writing to {folder}; wait for it to finish and try again"
        ) from None
    try:
        yield
    finally:
        lock.release()


def read_file(path: Path, what: str, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read a file that the user named as `what`, such as "a bundle"."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {cause}; expected {what}")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than {limit:,} bytes, too large for {what}")
    return path.read_bytes()
