"""The exchange: a folder or an fsspec URL, where bundles and packs are left.

Nothing in it is trusted. Readers check signatures, and only plain files within a limit are read.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgecdl_runtime.errors import EdgecdlError, ExchangeError, FormatError, first_line
from edgecdl_runtime.formats import bundle, pack
from edgecdl_runtime.system.files import remove_partial_files, write_atomically
from edgecdl_runtime.system.urls import is_url, shown

INDEX, REVOCATIONS = "releases.index", "revoked.notice"
BUNDLES, PACKS, RECEIPTS, SET_ASIDE = "bundles", "packs", "receipts", "set-aside"
_READ_AND_WRITE, _ALL_MODES = 0o666, 0o7777


def bundle_path(release: int) -> str:
    return f"{BUNDLES}/{release}{bundle.SUFFIX}"


def pack_path(device: str, name: str) -> str:
    return f"{PACKS}/{device}/{name}{pack.SUFFIX}"


def receipt_path(device: str) -> str:
    return f"{RECEIPTS}/{device}.receipt"


def absolute(location: str, base: Path) -> str:
    return location if is_url(location) else str((base / Path(location).expanduser()).resolve())


class Exchange:
    """Paths are relative to its root. Each of its files has one writer."""

    def __init__(self, location: str) -> None:
        import fsspec  # slow to load, and most commands need none

        self.name, self._location = shown(location), location
        with self._reaching():
            self._files, root = fsspec.url_to_fs(location if is_url(location) else "/")
        self._root = str(root if is_url(location) else location)  # fsspec would parse a `::` in it
        self._local = "file" in self._files.protocol
        if self._local and not Path(self._root).is_dir():
            raise ExchangeError(
                f"the exchange {self._root} is not a folder here; mount it, or name another"
            )

    def list(self, folder: str) -> list[str]:
        """Return the plain files at any depth of `folder`, less hidden ones, in name order."""
        with self._reaching():
            self._files.invalidate_cache()
            found = self._files.find(self._full(folder), detail=True)
        paths = [path for path, info in found.items() if info["type"] == "file"]
        names = [path.removeprefix(self._full("")) for path in paths]
        return sorted(name for name in names if "/." not in name and name != folder)

    def read(self, path: str, limit: int) -> bytes | None:
        """Return None if there is no such file."""
        with self._reaching(), suppress(FileNotFoundError, NotADirectoryError):
            self._files.invalidate_cache()
            info = self._files.info(self._full(path))
            if info["type"] != "file" or info["size"] > limit:
                raise FormatError(f"{path} is not a plain file of at most {limit:,} bytes")
            size = info["size"]
            return bytes(self._files.cat_file(self._full(path), start=0, end=size)) if size else b""
        return None

    def write(self, path: str, data: bytes) -> None:
        full = self._full(path)
        with self._reaching():
            if self._local:
                self._make_folders(path)
                remove_partial_files(Path(full).parent)
                write_atomically(Path(full), data)
                self._share(Path(full), _READ_AND_WRITE)
                return
            try:
                self._files.pipe_file(full, data)
            except FileNotFoundError:  # only now, or an object store would try to make its bucket
                self._files.makedirs(full.rpartition("/")[0], exist_ok=True)
                self._files.pipe_file(full, data)

    def remove(self, path: str) -> None:
        with self._reaching(), suppress(FileNotFoundError):
            self._files.rm_file(self._full(path))

    def move(self, path: str, to: str) -> None:
        """Neither name is taken for a pattern, as fsspec's own `mv` would take it."""
        source, target = self._full(path), self._full(to)
        with self._reaching():
            if self._local:
                self._make_folders(to)
                Path(source).replace(target)
            else:
                self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._files.cp_file(source, target)
                self._files.rm_file(source)

    def _make_folders(self, path: str) -> None:
        for folder in (Path(self._root, part) for part in reversed(Path(path).parents[:-1])):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                self._share(folder, _ALL_MODES)

    def _share(self, path: Path, modes: int) -> None:
        """Host and devices may be different users, so it gets the root's group and permissions."""
        root = Path(self._root).stat()
        with suppress(OSError):  # a USB stick has none, and this user may not be in the group
            os.chown(path, -1, root.st_gid)
        with suppress(OSError):
            path.chmod(path.stat().st_mode & 0o777 | root.st_mode & modes)

    def _full(self, path: str) -> str:
        return f"{self._root.rstrip('/')}/{path}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except EdgecdlError:
            raise
        except Exception as error:  # noqa: BLE001 - each file system has errors of its own
            raise ExchangeError(f"the exchange {self.name} failed: {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        if is_url(self._location) and any(mark in self._location for mark in "@?"):
            return getattr(error, "strerror", None) or type(error).__name__  # it may quote a secret
        return first_line(error)
