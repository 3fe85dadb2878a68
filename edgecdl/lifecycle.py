"""The states of versions and releases, and who may move them. No I/O.

A release is in the state of its version.

    State        Meaning                                             Moved on by
    draft        a person made it, and has not published it          a person
    pending      a cycle made it, from the newest that is published  a cycle, or a person
    on trial     it is offered to some devices                       a person, a device, a cycle *
    live         it is offered to all                                a person, a device, a cycle
    rolled back  a device rejected it, or a release it rests on      a person
    superseded   the fleet has gone on from it                       a person
    withdrawn    a person went back from it, and published           a person

    * if the trial is a cycle's own, and each device has run the release

Invariants:

- Only a publication changes what the fleet is meant to run. The current version is the one that a
  person works on, and `revert` alone ships nothing.
- A cycle builds on that version and on its own pending ones, and publishes nothing else.
- A cycle never overrules a person or a device. Where the owner's meaning is in doubt it waits, and
  says why.
- A cycle does not redo a withdrawn round, until a person has taught the model that domain.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from edgecdl_runtime.formats.notices import bars
from edgecdl_runtime.system.records import Record

State = Literal["draft", "pending", "on trial", "live", "rolled back", "superseded", "withdrawn"]


@dataclass(frozen=True)
class Made:
    """What matters here of a version."""

    parent: int | None
    domain: str
    by_cycle: bool
    adapted: bool  # without labels


class Publication(Record):
    release: int
    version: int
    devices: list[str] | None  # None: all of them
    by_person: bool
    after: int  # the highest version at the time
    time: str  # UTC, ISO 8601
    overruled: list[str]  # the devices that the person knew to have rolled this release back


@dataclass(frozen=True)
class Wait:
    """Why cycles run no round."""

    cause: Literal["restored", "unpublished", "by hand", "rolled back", "reverted", "trial"]
    text: str


def standing(publications: Iterable[Publication]) -> list[Publication]:
    """Drop those that later ones leave with no taker."""
    kept: list[Publication] = []
    for new in publications:
        kept = [old for old in kept if old.release != new.release and not _covers(new, old)]
        kept.append(new)
    return kept


def _covers(new: Publication, old: Publication) -> bool:
    return new.devices is None or (old.devices is not None and {*new.devices} >= {*old.devices})


@dataclass(frozen=True)
class Lifecycle:
    versions: Mapping[int, Made]
    current: int | None
    publications: Sequence[Publication]  # oldest first
    rejected: Mapping[str, int] = field(default_factory=dict)  # the release, by device
    lost: int = 0  # the highest release that exists, but that this project has no record of
    lost_version: int | None = None  # that it has the model of, if the project has that
    by_hand: int | None = None  # the version of an exported release that every device runs
    triers: Mapping[str, bool] = field(default_factory=dict)  # has each run the trial's release?

    @property
    def newest(self) -> Publication | None:
        return self.publications[-1] if self.publications else None

    @property
    def trial(self) -> Publication | None:
        return self.newest if self.newest and self.newest.devices is not None else None

    @cached_property
    def live(self) -> Publication | None:
        return next((made for made in reversed(self.publications) if made.devices is None), None)

    @cached_property
    def pending(self) -> int | None:
        """Return the last of the versions that cycles have added to the newest publication."""
        if self.newest is None:
            return None
        after = self.newest.after
        own = {number for number, made in self.versions.items() if made.by_cycle and number > after}
        published = self.lineage(self.newest.version)
        for number in sorted(own, reverse=True):
            if [step for step in self.lineage(number) if step not in own] == published:
                return number
        return None

    @property
    def base(self) -> int | None:
        """Return the version that a cycle's next round starts from."""
        return self.pending or (self.newest.version if self.newest else None)

    def lineage(self, version: int | None) -> list[int]:
        """Return the first version, and on to this one."""
        found = []
        while version:
            found.append(version)
            version = self.versions[version].parent
        return found[::-1]

    def rests_on(self, publication: Publication) -> dict[int, list[str]]:
        """Return its release, and those before it back to the last that a person published.

        Each comes with the devices whose rollback of it has been overruled.
        """
        place = max(n for n, made in enumerate(self.publications) if made is publication)
        found = {}
        for made in reversed(self.publications[: place + 1]):
            found[made.release] = made.overruled
            if made.by_person:
                break
        return found

    def rolled_back_by(self, publication: Publication) -> list[str]:
        releases = self.rests_on(publication) if self.rejected else {}
        return sorted(name for name, own in self.rejected.items() if bars(releases, name, own))

    def offers(self, bundles: Collection[int]) -> list[Publication]:
        """A release that is rolled back gives way to an earlier one, if that was not withdrawn."""
        return standing(
            made
            for made in self.publications
            if made.release in bundles and made.version in self._meant
            if not self.rolled_back_by(made)
        )

    def state(self, version: int) -> State:
        if self.newest and version == self.newest.version and self.rolled_back_by(self.newest):
            return "rolled back"
        if self.live and version == self.live.version:
            return "live"
        if self.trial and version == self.trial.version:
            return "on trial"
        if version in self._meant:
            return "superseded" if version in self._published else "pending"
        if version not in self._published and not self.versions[version].by_cycle:
            return "draft"
        return "withdrawn" if self._was_withdrawn(version) else "superseded"

    def withdrawn_round(self, domain: str) -> int | None:
        """Return a withdrawn version that a cycle's round on this domain would only make again."""
        own = {number: made for number, made in self.versions.items() if made.domain == domain}
        taught = max(own.keys() & self._meant, default=0)
        later = (number for number in own if number > taught and own[number].adapted)
        return max((number for number in later if self.state(number) == "withdrawn"), default=None)

    def needs_new_number(self) -> bool:
        """Whether a person's release has the number of another, as can happen after a restore."""
        if not (self.newest and self.newest.by_person and self.newest.release == self.lost):
            return False
        wait = replace(self, lost=0).wait()
        return wait is None or wait.cause == "trial"

    def may_promote(self) -> bool:
        return self.trial is not None and self.wait() is None

    def wait(self) -> Wait | None:
        newest, base = self.newest, self.base
        if self.lost and self.lost >= (newest.release if newest else 0):
            known = f" Devices run version {self.lost_version} as it." * bool(self.lost_version)
            return Wait(
                "restored",
                f"The project does not know release {self.lost}, as after a restore, so no round "
                f"is run.{known} Repeat any `revoke` and `revert` since the backup, and then run "
                "`edgecdl publish`.",
            )
        if newest is None or base is None:
            return Wait("unpublished", "No round is run until you run `edgecdl publish`.")
        if self.by_hand and self.by_hand != base:
            return Wait(
                "by hand",
                f"Every device runs version {self.by_hand}, which is not published, so no round is "
                f"run. Run `edgecdl publish` with that version current, or with {base}.",
            )
        parent = self.versions[newest.version].parent
        back = f" To withdraw it, run `edgecdl revert {parent}` and publish." * bool(parent)
        keep = f"With version {newest.version} current, `edgecdl publish`"
        if devices := self.rolled_back_by(newest):
            release = min(self.rejected[device] for device in devices)
            return Wait(
                "rolled back",
                f"{', '.join(devices)} rolled release {release} back, so no round is run. {keep} "
                f"gives it to the other devices, and with `--again` to all.{back}",
            )
        if self.current and self._goes_back(base, self.current):
            return Wait(
                "reverted",
                f"Version {self.current} is current, but the fleet has gone on to {base}, so no "
                f"round is run. Run `edgecdl publish` to take the fleet back, or "
                f"`edgecdl revert {base}` to go on.",
            )
        idle = sorted(device for device, has_run in self.triers.items() if not has_run)
        if not self.trial or (self.triers and not idle and not newest.by_person):
            return None
        until = f", until {', '.join(idle)} has classified frames with it that are not black"
        return Wait(
            "trial",
            f"No round is run while release {newest.release} is on trial"
            f"{until if idle and not newest.by_person else ''}. {keep} gives it to all.{back}",
        )

    @cached_property
    def _meant(self) -> set[int]:
        """The versions that are meant to reach devices, themselves or in their descendants."""
        return {*self.lineage(self.base), *self.lineage(self.live.version if self.live else None)}

    @cached_property
    def _published(self) -> dict[int, int]:
        """For each version that has gone out, the highest that existed when it first did."""
        found: dict[int, int] = {}
        for made in self.publications:
            version: int | None = made.version
            while version and version not in found:
                found[version], version = made.after, self.versions[version].parent
        return found

    def _branch(self, version: int, other: int) -> int | None:
        """Return the first in the lineage of `version` that is not in that of the `other`."""
        shared = set(self.lineage(other))
        return next((number for number in self.lineage(version) if number not in shared), None)

    def _goes_back(self, left: int, chosen: int) -> bool:
        """Whether someone reverted from `left` to reach `chosen`, as no older draft needed."""
        own, other = self._branch(left, chosen), self._branch(chosen, left)
        return own is not None and (other is None or other > own)

    def _was_withdrawn(self, version: int) -> bool:
        """Judge it by the publication that left it out, whatever has been published since."""
        chosen = self.base
        for made in reversed(self.publications):
            if version in self.lineage(made.version) or made.after < version:
                break
            chosen = made.version
        if chosen is None or (branch := self._branch(chosen, version)) is None or branch > version:
            return True
        return version in self._published and self._published[branch] < version
