"""Install a bundle: verify it, run its probes, and only then switch, in one rename."""

from pathlib import Path

from edgecdl_runtime.classifier import Classifier
from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.files import (
    numbers_in,
    read_file,
    remove_partial_files,
    sole_writer,
    write_atomically,
)
from edgecdl_runtime.formats.bundle import SUFFIX, Bundle
from edgecdl_runtime.loading import BackendName

KEPT_RELEASES = 2  # the installed one, and the one before


class Updates:
    """The bundles in `bundles/`, named by release. The highest is the installed one."""

    def __init__(self, state: Path, project_key: str, backend: BackendName) -> None:
        self._state = state
        self._folder = state / "bundles"
        self._project_key = project_key
        self._backend = backend

    def release(self) -> int | None:
        return max(self._releases(), default=None)

    def installed(self) -> Bundle | None:
        if (release := self.release()) is None:
            return None
        path = self._path(release)
        return Bundle.from_bytes(path.read_bytes(), str(path), self._project_key)

    def open(self, bundle: Bundle) -> Classifier:
        return Classifier(bundle, self._backend, cache=self._state / "engines")

    def install(self, path: Path) -> tuple[Bundle, Classifier]:
        data = read_file(path, f"a {SUFFIX} bundle")
        bundle = Bundle.from_bytes(data, str(path), self._project_key)
        release = bundle.manifest.release
        with sole_writer(self._state):
            if release < (current := self.release() or 0):
                raise FormatError(
                    f"{path} is release {release}, older than the installed {current}; to go "
                    "back, run `edgecdl revert` on the host and export again"
                )
            classifier = self.open(bundle)  # builds any engine, and runs the probes
            write_atomically(self._path(release), data)
            remove_partial_files(self._folder)
            for old in self._releases()[:-KEPT_RELEASES]:
                self._path(old).unlink()
        return bundle, classifier

    def _releases(self) -> list[int]:
        return numbers_in(self._folder, SUFFIX)

    def _path(self, release: int) -> Path:
        return self._folder / f"{release}{SUFFIX}"
