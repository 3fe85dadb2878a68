"""Bytes by key in a nameless temporary file, where they take no memory."""

import os
import tempfile
import threading
import weakref
from pathlib import Path


class DiskCache:
    """It is read, not mapped: a mapped file would count as memory once read."""

    def __init__(self, folder: Path | None) -> None:
        self._places: dict[int, tuple[int, int]] = {}  # length and offset
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - closed with the cache
        self._writing = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def __setitem__(self, key: int, data: bytes) -> None:
        with self._writing:
            offset = self._file.tell()
            self._file.write(data)
            self._file.flush()
            self._places[key] = (len(data), offset)

    def __getitem__(self, key: int) -> bytes:
        return os.pread(self._file.fileno(), *self._places[key])
