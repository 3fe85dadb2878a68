"""Immutable files named by their content's hash. Versions share whatever did not change."""

from collections.abc import Collection
from pathlib import Path

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.system.files import remove_partial_files, sha256, write_atomically


class Objects:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, data: bytes) -> str:
        key = sha256(data)
        if not (self._folder / key).exists():
            write_atomically(self._folder / key, data)
        return key

    def get(self, key: str) -> bytes:
        path = self._folder / key
        if not path.is_file() or sha256(data := path.read_bytes()) != key:
            raise FormatError(
                f"{path} is missing or damaged; restore it from a backup, or go to another "
                "version with `edgecdl revert`"
            )
        return data

    def keep_only(self, keys: Collection[str]) -> None:
        remove_partial_files(self._folder)
        for path in self._folder.glob("?" * 64):
            if path.name not in keys:
                path.unlink()
