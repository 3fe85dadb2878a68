"""What a project has signed and put on offer. Hold the fleet's lock to write."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from edgecdl.lifecycle import Publication, standing
from edgecdl.store.devices import Devices
from edgecdl_runtime.formats.bundle import SUFFIX, Bundle, BundleManifest
from edgecdl_runtime.formats.card import Precision, Target
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.system.files import numbers_in, remove_partial_files, write_atomically
from edgecdl_runtime.system.records import Array, Series, Stored

if TYPE_CHECKING:
    from edgecdl_export import Built


class Release(Stored):
    version: int
    precision: Precision
    target: Target
    model: str  # the hash that devices tag their statistics with
    means: Array  # of its GMM, which rounding moves from the version's

    def rounded(self, gmm: Gmm) -> Gmm:
        """Return its version's `gmm` as devices have it."""
        return gmm.model_copy(update={"model": self.model, "means": self.means})


class _Publications(Stored):
    publications: list[Publication]  # oldest first


class Releases:
    def __init__(self, store: Path) -> None:
        self.records = Series(store / "releases", Release)
        self._publications, self._bundles = store / "publications.json", store / "bundles"

    def sign(self, built: "Built", devices: Devices, above: int = 0) -> tuple[int, bytes]:
        """Return the next release and its bundle. It is recorded first, so never used twice."""
        card, number = built.card, max(self.records.next_number(), above + 1)
        record = Release(
            version=card.version,
            precision=card.precision,
            target=card.target,
            model=card.gmm.model,
            means=card.gmm.means.astype("float32"),
        )
        self.records.put(number, record)
        bundle = Bundle(BundleManifest(release=number, card=card), built.graph)
        return number, bundle.to_bytes(devices.signing_key(), devices.retired_keys())

    def gmms(self, version: int, gmm: Gmm) -> list[Gmm]:
        """Return a version's `gmm` as each of its releases has it, rounding included."""
        own = [found for found in self.records.items().values() if found.version == version]
        return [made.rounded(gmm) for made in own] or [gmm]

    def versions_by_model(self) -> dict[str, int]:
        return {made.model: made.version for made in self.records.items().values()}

    def version_of(self, release: int | None) -> int | None:
        found = self.records.get(release or 0)
        return found.version if found else None

    def publications(self) -> list[Publication]:
        path = self._publications
        return _Publications.read(path).publications if path.exists() else []

    def set_publications(self, publications: list[Publication]) -> None:
        write_atomically(self._publications, _Publications(publications=publications).to_json())

    def bundles(self) -> list[int]:
        return numbers_in(self._bundles, SUFFIX)

    def bundle(self, release: int) -> Path:
        """Return where a published bundle is kept, so that the exchange can be mended from it."""
        return self._bundles / f"{release}{SUFFIX}"

    def prune_bundles(self, newest: int, needed: Collection[int]) -> set[int]:
        """Return the releases whose bundles stay."""
        held = self.bundles()
        kept = {*held[-newest:], *needed, *(made.release for made in standing(self.publications()))}
        for release in set(held) - kept:
            self.bundle(release).unlink()
        remove_partial_files(self._bundles)
        return kept

    def versions_in_use(self, running: Collection[int]) -> set[int]:
        """Return those that devices run or are offered, and the last two, which go by hand too."""
        offered = [made.release for made in standing(self.publications())]
        releases = {*running, *offered, *self.records.numbers()[-2:]}
        return set(filter(None, map(self.version_of, releases)))
