"""A project's folder, opened: its settings, the parts of its store, and its locks. No torch."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from edgecdl.config import Config
from edgecdl.data.pictures import Pictures
from edgecdl.rounds.catalogue import Catalogue
from edgecdl.rounds.naming import Label, Naming
from edgecdl.store.cycles import Cycles
from edgecdl.store.devices import Devices
from edgecdl.store.inbox import Inbox
from edgecdl.store.library import FILE, Library
from edgecdl.store.migrations import migrate
from edgecdl.store.releases import Releases
from edgecdl.store.versions import Versions
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.exchange import Exchange, absolute
from edgecdl_runtime.system.files import PathLike, sole_writer
from edgecdl_runtime.system.urls import is_url

CONFIG_FILE = "edgecdl.toml"
STORE = "store"
_SECONDS_TO_WAIT = 600


class Store:
    def __init__(self, folder: PathLike = ".") -> None:
        """Open a project. One that an earlier release stored is migrated first."""
        self.folder = Path(folder)
        self.store = self.folder / STORE
        if not (self.folder / CONFIG_FILE).is_file():
            raise InputError(
                f"{self.folder} has no {CONFIG_FILE}; run `edgecdl init`, or name the project's "
                "folder with --project"
            )
        migrate(self.store, self.folder / CONFIG_FILE)
        if not (self.store / FILE).is_file():
            raise InputError(f"{self.store / FILE} is missing; restore it from a backup")
        self.config = Config.read(self.folder / CONFIG_FILE)
        self.versions = Versions(self.store)
        self.library = Library(self.store)
        self.devices = Devices(self.store)
        self.releases = Releases(self.store)
        self.inbox = Inbox(self.store)
        self.cycles = Cycles(self.store)
        self._holders: dict[str, int] = {}  # the thread that has each lock

    @property
    def image_size(self) -> int:
        return self.versions.backbone.image_size

    def writing(self) -> AbstractContextManager[None]:
        """Hold the project's lock, for the library and new versions. It is held during training."""
        return self._holding(".lock", 0)

    def managing(self) -> AbstractContextManager[None]:
        """Hold the fleet's lock, for devices, the inbox, releases and the current version.

        Nobody trains while holding it, so it is waited for. Take the project's lock first, if any.
        """
        return self._holding(".fleet.lock", _SECONDS_TO_WAIT)

    @contextmanager
    def _holding(self, name: str, seconds: float) -> Iterator[None]:
        """The thread that has a lock may ask again."""
        if self._holders.get(name) == threading.get_ident():
            yield
            return
        with sole_writer(self.store, name, seconds):
            self._holders[name] = threading.get_ident()
            try:
                yield
            finally:
                del self._holders[name]

    def existing(self, version: int | None = None) -> int:
        """Return `version`, or else the current one."""
        number = self.versions.current() if version is None else version
        if number is None:
            raise InputError(
                "this project has no model yet; run `edgecdl learn DATA --domain NAME` on "
                "labelled images first"
            )
        return number

    def class_names(self) -> list[str]:
        """Return the current version's classes."""
        current = self.versions.current()
        return self.versions.record(current).contents.classes if current else []

    def former_names(self) -> dict[str, str]:
        """Return the present class of each name that `classes rename` or `merge` has replaced."""
        naming, known, found = self.naming(), self.class_names(), {}
        for version in map(self.versions.record, naming.lineage):
            for old in version.round.edit if version.round.kind == "edit" else ():
                name = naming.name(Label(old, version.parent or 0, by_person=True))
                if name and old not in known:
                    found[old] = name
        return found

    def naming(self, version: int | None = None) -> Naming:
        version = version or self.versions.current()
        return Naming.of(self.versions.records(), version)

    def catalogue(self, version: int | None = None) -> Catalogue:
        """Return the library's list, with labels as `version` or the current one sees them."""
        catalogue = self.library.catalogue(self.naming(version))
        catalogue.drop_guesses_after(self.versions.highest())
        return catalogue

    def pictures(self) -> Pictures:
        """Return an empty cache over the library. It lies in the store, which is private."""
        return Pictures(self.image_size, self.store, self.library)

    def exchange_location(self) -> str:
        """A missing folder is made only inside the project: any other may be an unplugged disk."""
        location = absolute(self.config.exchange, self.folder)
        if not is_url(location) and Path(location).is_relative_to(self.folder.resolve()):
            Path(location).mkdir(parents=True, exist_ok=True)
        return location

    def exchange(self) -> Exchange:
        return Exchange(self.exchange_location())
