"""What a project has signed and put on offer. Hold its lock around the methods that write."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from nacl.signing import SigningKey

from edgecdl_runtime.formats.bundle import SUFFIX, Bundle, BundleManifest
from edgecdl_runtime.formats.card import Precision, Target
from edgecdl_runtime.formats.notices import Index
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


class Releases:
    def __init__(self, store: Path) -> None:
        self.records = Series(store / "releases", Release)
        self._index, self._bundles = store / "offers.json", store / "bundles"

    def sign(self, built: "Built", key: SigningKey, above: int = 0) -> tuple[int, bytes]:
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
        return number, Bundle(BundleManifest(release=number, card=card), built.graph).to_bytes(key)

    def gmms(self, version: int, gmm: Gmm) -> list[Gmm]:
        """Return a version's `gmm` as each of its releases has it, rounding included."""
        own = [found for found in self.records.items().values() if found.version == version]
        moved = [gmm.model_copy(update={"model": made.model, "means": made.means}) for made in own]
        return moved or [gmm]

    def version_of(self, release: int | None) -> int | None:
        found = self.records.get(release or 0)
        return found.version if found else None

    def index(self) -> Index:
        return Index.read(self._index) if self._index.exists() else Index(offers=[])

    def set_index(self, index: Index) -> None:
        write_atomically(self._index, index.to_json())

    def bundle(self, release: int) -> Path:
        """Return where a published bundle is kept, so that the exchange can be mended from it."""
        return self._bundles / f"{release}{SUFFIX}"

    def prune_bundles(self, newest: int, running: Collection[int]) -> set[int]:
        """Return the releases whose bundles stay."""
        held = numbers_in(self._bundles, SUFFIX)
        kept = {*held[-newest:], *running, *(offer.release for offer in self.index().offers)}
        for release in set(held) - kept:
            self.bundle(release).unlink()
        remove_partial_files(self._bundles)
        return kept

    def versions_in_use(self, running: Collection[int]) -> set[int]:
        """Return those that devices run or are offered, and the last two, which go by hand too."""
        offered = [offer.release for offer in self.index().offers]
        releases = {*running, *offered, *self.records.numbers()[-2:]}
        return set(filter(None, map(self.version_of, releases)))
