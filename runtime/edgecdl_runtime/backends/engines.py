"""Build TensorRT engines, and keep the latest few.

An engine's name holds the hash of its whole graph, weights included, and that of the machine.
So neither new weights nor a new JetPack can meet an old engine.
"""

import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from edgecdl_runtime.backends.choice import Backend, probed
from edgecdl_runtime.errors import BackendError, MissingExtraError
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.system.files import remove_partial_files, sha256, write_atomically

_log = logging.getLogger(__name__)

MAX_BATCH = 8
WORKSPACE_BYTES = 2**30  # a Jetson's GPU shares the memory that everything else runs in
_BUILD_SECONDS = 3600
_KEPT = 4
_TRIES = 3  # a build takes minutes, and `auto` would repeat it at every start

_T = TypeVar("_T")


@dataclass(frozen=True)
class Engines:
    """A folder of `<serial>-<precision>-<graph>-<machine>.engine` and `<machine>.timing`."""

    folder: Path
    machine: str

    def open(
        self, graph: bytes, card: Card, start: Callable[[bytes], Backend], *, insist: bool
    ) -> Backend:
        """Start the graph's engine. If there is none that starts and passes its probes, build one.

        Unless told to `insist`, give up on a graph whose builds keep failing, in whatever way.
        """

        def proved(engine: bytes) -> Backend:
            return probed(start(engine), card)

        problem = None
        if engine := self.find(graph, card):
            try:
                backend = proved(engine)
            except BackendError as error:
                problem = f"the engine that was kept fails: {error}"
                _log.warning("%s", problem)
            else:
                with suppress(OSError):  # the cache may be read-only
                    self._record(graph, card).unlink(missing_ok=True)
                return backend
        if not insist and len(causes := self.failures(graph, card)) >= _TRIES:
            raise BackendError(f"{causes[-1]}, {_TRIES} times; --backend tensorrt tries again")
        _, backend = self.build(graph, card, proved)
        if problem:  # or engines that pass only when they are new would be built for ever
            self._note(graph, card, problem)
        return backend

    def find(self, graph: bytes, card: Card) -> bytes | None:
        found = sorted(self.folder.glob(f"*-{self._key(graph, card)}.engine"))
        return found[-1].read_bytes() if found else None

    def failures(self, graph: bytes, card: Card) -> list[str]:
        """Return what went wrong at each build of this engine, since a kept one last started."""
        path = self._record(graph, card)
        return path.read_text(encoding="utf-8").splitlines() if path.exists() else []

    def build(self, graph: bytes, card: Card, prove: Callable[[bytes], _T]) -> tuple[bytes, _T]:
        """Return a new engine, and what `prove` made of it. It is kept only if that succeeds."""
        if not find_spec("polygraphy"):
            raise MissingExtraError("polygraphy", "tensorrt")
        self.folder.mkdir(parents=True, exist_ok=True)
        _log.info("building a TensorRT engine; this can take minutes")
        before, key = self.find(graph, card), self._key(graph, card)
        with FileLock(self.folder / ".lock"):  # two builds at once would spoil their timings
            if (found := self.find(graph, card)) and found != before:
                return found, prove(found)  # another process built it meanwhile
            timing = self.folder / f"{self._machine_key}.timing"
            known = timing.read_bytes() if timing.exists() else b""
            try:
                engine, timings = _build_apart(graph, card.image_size, known)
                proof = prove(engine)
            except BackendError as error:
                timing.unlink(missing_ok=True)  # it would lead to the same kernels
                self._note(graph, card, str(error))
                raise
            write_atomically(timing, timings)
            self._keep(engine, key)
        return engine, proof

    def _keep(self, engine: bytes, key: str) -> None:
        older = sorted(self.folder.glob("[0-9]*-*.engine"))
        serial = int(older[-1].name.split("-")[0]) + 1 if older else 1
        write_atomically(self.folder / f"{serial:06}-{key}.engine", engine)
        others = (path for path in self.folder.glob("*.failed") if path.stem != key)
        for path in (*older[: 1 - _KEPT], *others):
            path.unlink()
        remove_partial_files(self.folder)

    def _note(self, graph: bytes, card: Card, cause: str) -> None:
        causes = [*self.failures(graph, card)[-_TRIES:], " ".join(cause.split())]
        write_atomically(self._record(graph, card), "\n".join(causes).encode())

    def _record(self, graph: bytes, card: Card) -> Path:
        return self.folder / f"{self._key(graph, card)}.failed"

    @property
    def _machine_key(self) -> str:
        return sha256(self.machine.encode())[:16]

    def _key(self, graph: bytes, card: Card) -> str:
        return f"{card.precision}-{sha256(graph)}-{self._machine_key}"


def _build_apart(graph: bytes, size: int, timings: bytes) -> tuple[bytes, bytes]:
    """Build in a subprocess, so that running out of memory does not end the classifier."""
    with tempfile.TemporaryDirectory(prefix="edgecdl-engine-") as name:
        scratch = Path(name)
        (scratch / "model.onnx").write_bytes(graph)
        (scratch / "timing").write_bytes(timings)
        limits = map(str, (size, MAX_BATCH, WORKSPACE_BYTES))
        command = [sys.executable, "-m", f"{__package__}.build_engine", *limits]
        try:
            result = subprocess.run(
                command, cwd=scratch, capture_output=True, timeout=_BUILD_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise BackendError(f"the engine was not built within {_BUILD_SECONDS} s") from None
        if result.returncode:
            raise BackendError(f"TensorRT cannot build the engine ({_cause(result)})")
        return (scratch / "model.engine").read_bytes(), (scratch / "timing").read_bytes()


def _cause(result: subprocess.CompletedProcess[bytes]) -> str:
    """Return TensorRT's own first error, which Polygraphy prints, or else Python's."""
    if result.returncode < 0:
        return f"killed by signal {-result.returncode}, perhaps for lack of memory"
    lines = (result.stdout + result.stderr).decode(errors="replace").strip().splitlines()
    errors = [line.removeprefix("[E] ") for line in lines if line.startswith("[E] ")]
    return [*errors, *lines[-1:], "no message"][0]
