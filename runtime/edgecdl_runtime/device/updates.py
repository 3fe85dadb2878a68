"""Install a bundle: verify it, try it on probes and samples, and then switch, in one rename."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.classifier import Classifier
from edgecdl_runtime.device.identity import read_identity, trust
from edgecdl_runtime.device.probation import Probation, Proof
from edgecdl_runtime.errors import BackendError, FormatError, InputError
from edgecdl_runtime.formats.bundle import SUFFIX, Bundle
from edgecdl_runtime.formats.notices import Offer
from edgecdl_runtime.system.files import (
    numbers_in,
    remove_partial_files,
    rename,
    sha256,
    sole_writer,
    write_atomically,
)

KEPT_RELEASES = 2  # the installed one, and the one before
_REJECTED = ".rejected"


@dataclass(frozen=True)
class Loaded:
    release: int
    classifier: Classifier


class Updates:
    """The bundles in `bundles/`, named by release. The highest is the installed one.

    A rollback renames it to `N.rejected`.
    """

    def __init__(self, state: Path, backend: BackendName) -> None:
        self._state = state
        self._folder = state / "bundles"
        self.probation = Probation(self._folder)
        self._backend = backend

    def releases(self) -> list[int]:
        """Return the installed release, then the one before."""
        return numbers_in(self._folder, SUFFIX)[::-1]

    def rejected(self) -> int | None:
        """Return the release that was rolled back from, unless it has been overtaken."""
        highest = max(numbers_in(self._folder, _REJECTED), default=0)
        return highest if highest > max(self.releases(), default=0) else None

    def stamp(self) -> object:
        """Return something that changes whenever a bundle is installed or rolled back."""
        return sorted((path.name, path.stat().st_ino) for path in self._folder.glob(f"*{SUFFIX}"))

    def needs(self, offer: Offer) -> bool:
        """Whether the offer is newer than all that it has had, or differs from its own copy."""
        installed = max(self.releases(), default=0)
        if offer.release == installed:
            return sha256(self._path(installed).read_bytes()) != offer.sha256
        return offer.release > (self.rejected() or installed)

    def damaged(self, offer: Offer | None) -> int | None:
        """Return the installed release, if it cannot be read. `needs` checks the one on offer."""
        installed = max(self.releases(), default=None)
        if installed is None or (offer and offer.release == installed):
            return None
        try:
            self.read(installed)
        except FormatError:
            return installed
        return None

    def read(self, release: int) -> Bundle:
        """Its signer was checked when it was installed, and may have been replaced since."""
        path = self._path(release)
        return Bundle.from_bytes(path.read_bytes(), str(path))

    def load(self, bundle: Bundle) -> Loaded:
        """Build any engine, and run the probes."""
        classifier = Classifier(bundle, self._backend, cache=self._state / "engines")
        return Loaded(bundle.manifest.release, classifier)

    def install(self, data: bytes, origin: str, examine: Callable[[Classifier], Proof]) -> Loaded:
        bundle = Bundle.from_bytes(data, origin, read_identity(self._state).project_key)
        release = bundle.manifest.release
        with sole_writer(self._state):
            trust(self._state, bundle.signer)
            if release < (installed := max(self.releases(), default=0)):
                raise FormatError(
                    f"{origin} is release {release}, older than the installed {installed}; use "
                    "`edgecdl device rollback`, or `edgecdl revert` on the host and export again"
                )
            if release == installed and self._differs(release, bundle):
                raise FormatError(
                    f"{origin} is release {release}, as the installed one is, but another model; "
                    "export it again, to give it a new release"
                )
            loaded = self.load(bundle)
            remove_partial_files(self._folder)
            if release > installed:
                self.probation.begin(release, proof := examine(loaded.classifier))
                if proof.failure:
                    write_atomically(self._path(release).with_suffix(_REJECTED), b"")
                    raise BackendError(self.failure())
            write_atomically(self._path(release), data)
            for old in self.releases()[KEPT_RELEASES:]:
                self._path(old).unlink()
            for old in numbers_in(self._folder, _REJECTED):
                if old <= release:
                    self._path(old).with_suffix(_REJECTED).unlink()
            self.probation.keep_only(self.releases())
        return loaded

    def roll_back(self) -> Loaded:
        with sole_writer(self._state):
            loaded = self._load_earlier()
            self._reject(self.releases()[0])
        return loaded

    def give_up(self, release: int, failure: str, check: Callable[[Classifier], object]) -> Loaded:
        """Roll a failing release back, unless the one before fails the `check` too."""
        with sole_writer(self._state):
            if self.releases()[0] != release:
                raise InputError(f"release {release} is not the installed one")
            loaded = self._load_earlier()
            check(loaded.classifier)
            self.probation.fail(release, failure)
            self._reject(release)
        return loaded

    def failure(self) -> str | None:
        """Return why the device rejected a release by itself, until that is overtaken."""
        release = self.rejected()
        cause = self.probation.proof(release).failure if release else None
        return cause and f"release {release} failed here, so the one before runs: {cause}"

    def _load_earlier(self) -> Loaded:
        if len(releases := self.releases()) < 2:
            raise InputError(
                "there is no earlier model on this device; run `edgecdl revert` and "
                "`edgecdl publish` on the host"
            )
        return self.load(self.read(releases[1]))

    def _reject(self, release: int) -> None:
        rename(self._path(release), self._path(release).with_suffix(_REJECTED))

    def _differs(self, release: int, bundle: Bundle) -> bool:
        try:
            return self.read(release).graph != bundle.graph
        except FormatError:
            return False  # it is damaged, so anything signed is better

    def _path(self, release: int) -> Path:
        return self._folder / f"{release}{SUFFIX}"
