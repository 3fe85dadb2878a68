"""Recognise an edit of the classes that a user made by moving or renaming folders. No I/O.

A class has moved when a round leaves it with no image, having given its images another label. That
is an edit, for every domain, if no other domain has people's labels of the class, or if this domain
is the one that brought the class. Otherwise it only corrects this domain's labels.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from edgecdl.rounds.catalogue import Catalogue, Item
from edgecdl.rounds.history import Edit
from edgecdl.rounds.naming import Label

_log = logging.getLogger(__name__)
_STRAYS = 0.1  # of a class's images; a domain with fewer does not speak for the others


def implied_edit(
    catalogue: Catalogue, domain: str, given: Mapping[int, str], classes: Collection[str]
) -> Edit:
    """Compare the labels that were in use with those `given` now, by key."""
    members: dict[str, list[Item]] = defaultdict(list)
    for item in catalogue.stored.values():
        reading = catalogue.read(item)
        if item.in_use and reading.by_person and reading.name and reading.name in classes:
            members[reading.name].append(item)
    own = {
        name: [item for item in items if catalogue.items[item.key].domain == domain]
        for name, items in members.items()
    }
    edit = _moves(own, given)
    shared = [name for name in edit if len(own[name]) < len(members[name])]
    if doubtful := [
        name for name in shared if not _speaks_for(own[name], members[name], edit, name)
    ]:
        _log.warning(
            "every %s of %s has another label now, but other domains keep the class; to change it "
            "everywhere, use `edgecdl classes`",
            " and ".join(doubtful),
            domain,
        )
        return {}
    return edit


def _moves(own: Mapping[str, Sequence[Item]], given: Mapping[int, str]) -> Edit:
    """Return where each class of a domain has gone; None if to several.

    A round of corrections alone must bring all of a class. One that brings the domain again may
    lack some, such as deleted files and answers.
    """
    again = {name: [given[i.key] for i in items if i.key in given] for name, items in own.items()}
    is_whole = 2 * sum(map(len, again.values())) > sum(map(len, own.values()))
    edit = {}
    for name, labels in again.items():
        enough = len(own[name]) // 2 + 1 if is_whole else len(own[name])
        if labels and name not in labels and len(labels) >= enough:
            edit[name] = labels[0] if len(set(labels)) == 1 else None
    return edit


def _speaks_for(own: Sequence[Item], every: Sequence[Item], edit: Edit, name: str) -> bool:
    """Whether a domain's move of a class holds for other domains. A swap is only a correction."""
    first = min(every, key=lambda item: item.labels[-1].version)
    onward = edit[name]
    for _ in edit:
        if onward is None or onward == name:
            return False
        onward = edit.get(onward, onward)
    return first in own and len(own) >= _STRAYS * len(every)


def restate(catalogue: Catalogue, names: Mapping[int, str]) -> None:
    """Keep a round's labels, by key, as they were given, now that its edit applies to all others.

    Where the edit alone gives an image its new label, the old one stays: so `revert` undoes it.
    """
    for key, name in names.items():
        before = catalogue.stored.get(key)
        if before and (reading := catalogue.read(before)).by_person and reading.name == name:
            catalogue.update([key], labels=before.labels, role=before.role)
        else:
            catalogue.update([key], labels=(Label(name, catalogue.naming.version, by_person=True),))
