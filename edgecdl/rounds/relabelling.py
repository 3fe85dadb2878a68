"""Recognise an edit of the classes that a user made by moving or renaming folders. No I/O.

A class has moved when a round gives all of its domain's images of that class another label. That is
an edit, for every domain, if no other domain has people's labels of the class, or if this domain is
the one that brought the class. Otherwise it only corrects this domain's labels.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping

from edgecdl.rounds.catalogue import Catalogue
from edgecdl.rounds.history import Edit
from edgecdl.rounds.naming import Label

_log = logging.getLogger(__name__)


def implied_edit(catalogue: Catalogue, domain: str, classes: Collection[str]) -> Edit:
    """Compare the labels that were in use with those that the catalogue has now."""
    homes: dict[str, list[str]] = defaultdict(list)  # each class's domains, oldest first
    became: dict[str, set[str | None]] = defaultdict(set)  # of the classes of this domain
    for before in catalogue.stored.values():
        reading, now = catalogue.read(before), catalogue.items[before.key]
        if before.in_use and reading.by_person and reading.name and reading.name in classes:
            if now.domain not in homes[reading.name]:
                homes[reading.name].append(now.domain)
            if now.domain == domain:
                became[reading.name].add(catalogue.read(now).name)
    moved = {name: targets for name, targets in became.items() if name not in targets}
    edit = {name: targets.pop() if len(targets) == 1 else None for name, targets in moved.items()}
    shared = [name for name in edit if homes[name] != [domain]]
    if shared and set(edit.values()) == set(edit):  # folders that had each other's names
        return {}
    if doubtful := [name for name in shared if homes[name][0] != domain or edit[name] is None]:
        _log.warning(
            "every %s of %s has another label now, but other domains keep the class; to change it "
            "everywhere, use `edgecdl classes`",
            " and ".join(doubtful),
            domain,
        )
        return {}
    return edit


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
