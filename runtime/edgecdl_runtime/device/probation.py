"""How a release proves itself on a device: on its samples first, and then on live frames.

A release is blamed only for what the one before it gets through.
"""

import fcntl
import secrets
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from pydantic import Field

from edgecdl_runtime.classifier import Classifier
from edgecdl_runtime.errors import EdgecdlError, FormatError
from edgecdl_runtime.formats.pack import Change, Sample
from edgecdl_runtime.system.files import write_atomically
from edgecdl_runtime.system.records import Stored

COMPARED = 200  # of the newest samples
FRAMES, FAILURES = 20, 5  # so many failures among so many frames make a release fail
CRASHES = 3  # runs that end in it, before it has got through that many frames
_PROOF, _BUSY, _TALLY = ".json", ".busy", ".tally"
_GOOD, _CRASH = b".", b"x"


class Proof(Stored):
    changes: dict[str, Change] = Field(default_factory=dict)  # by camera
    failure: str | None = None


def compare(old: Classifier, new: Classifier, samples: Sequence[Sample]) -> Proof:
    compared, changed, errors = Counter[str](), Counter[str](), []
    for sample in samples:
        with suppress(EdgecdlError):
            before = old.predict(sample.image).label
            compared[sample.camera] += 1
            try:
                changed[sample.camera] += new.predict(sample.image).label != before
            except EdgecdlError as error:
                errors.append(error)
    if len(errors) >= FAILURES * max(compared.total() / FRAMES, 1):
        return Proof(failure=f"on {len(errors)} of {compared.total()} samples, {errors[0]}")
    return Proof(changes={name: Change(changed[name], count) for name, count in compared.items()})


class Probation:
    """Each release's files, beside its bundle. Trouble with them stops no prediction."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def proof(self, release: int) -> Proof:
        try:
            return Proof.read(self._path(release, _PROOF))
        except (FormatError, OSError):
            return Proof()

    def begin(self, release: int, proof: Proof) -> None:
        write_atomically(self._path(release, _PROOF), proof.to_json())
        write_atomically(self._path(release, _TALLY), b"")

    def fail(self, release: int, failure: str) -> None:
        with suppress(OSError):
            write_atomically(self._path(release, _PROOF), Proof(failure=failure).to_json())

    def keep_only(self, releases: Collection[int]) -> None:
        for path in self._folder.iterdir():
            is_ours = path.suffix in (_PROOF, _BUSY, _TALLY)
            if is_ours and path.name.partition(".")[0] not in map(str, releases):
                path.unlink(missing_ok=True)

    def watch(self, release: int) -> "Watch | None":
        """Return None once the release has got through enough frames."""
        tally = self._path(release, _TALLY)
        return Watch(tally) if _count(tally, _GOOD) in range(FRAMES) else None

    def crashes(self, release: int) -> int:
        """Marks that are found together count once: one kill may take several workers."""
        if not self.watch(release):
            return 0
        if left := [mark for mark in self._folder.glob(f"{release}.*{_BUSY}") if _is_left(mark)]:
            with suppress(OSError):
                for mark in left:
                    mark.unlink()
                _append(self._path(release, _TALLY), _CRASH)
        return _count(self._path(release, _TALLY), _CRASH) or 0

    def _path(self, release: int, suffix: str) -> Path:
        return self._folder / f"{release}{suffix}"


class Watch:
    """One process's mark, which it holds locked from the start of a frame until one succeeds.

    So the mark is left behind if the model kills the program, or an error of the model ends it.
    """

    def __init__(self, tally: Path) -> None:
        self._tally, self._mark = tally, tally.with_suffix(f".{secrets.token_hex(8)}{_BUSY}")
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def begin_frame(self) -> None:
        with self._lock, suppress(OSError):
            if self._file is None:
                self._file = self._mark.open("wb")
                fcntl.flock(self._file, fcntl.LOCK_EX)

    def succeed(self, *, counts: bool) -> bool:
        """Return whether the release has now proved itself."""
        with self._lock, suppress(OSError):
            if file := self._file:
                self._file = None
                with file:
                    self._mark.unlink()
            if counts:
                _append(self._tally, _GOOD)
            return _count(self._tally, _GOOD) not in range(FRAMES)
        return True


def _is_left(mark: Path) -> bool:
    with suppress(OSError), mark.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return mark.exists()
    return False


def _append(tally: Path, sign: bytes) -> None:
    with tally.open("ab") as file:
        file.write(sign)


def _count(tally: Path, sign: bytes) -> int | None:
    """A release from before there were tallies has none."""
    with suppress(OSError):
        return tally.read_bytes().count(sign)
    return None
