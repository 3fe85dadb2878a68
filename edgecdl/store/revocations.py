"""Keep a project's revocations in its exchange too, so that a restore does not undo them."""

import logging

from edgecdl.store.layout import Store
from edgecdl_runtime.errors import ExchangeError, FormatError
from edgecdl_runtime.exchange import REVOCATIONS, Exchange
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.notices import MAX_BYTES, Revocations

_log = logging.getLogger(__name__)


def revoke(store: Store, name: str) -> int:
    """Return how many of its samples were waiting. Hold the fleet's lock."""
    waiting = store.inbox.withdraw(name)  # first: once it is revoked, none may remain
    store.devices.revoke(name)
    return waiting


def share_revocations(store: Store, exchange: Exchange) -> None:
    """Give each side those that only the other has. Hold the fleet's lock."""
    key, members = store.devices.signing_key(), store.devices.members()
    try:
        data = exchange.read(REVOCATIONS, MAX_BYTES) or b""
        told = set(Revocations.from_bytes(data, REVOCATIONS, public_key(key)).keys)
    except FormatError:
        told = set()
    for name, member in members.items():
        if member.public_key in told and not member.revoked:
            _log.warning("%s was revoked after this project's backup, and so is again", name)
            revoke(store, name)
    own = {member.public_key for member in members.values() if member.revoked}
    if not own <= told:
        try:
            exchange.write(REVOCATIONS, Revocations(keys=sorted(own | told)).to_bytes(key))
        except ExchangeError as error:
            _log.warning("%s; the next cycle will note the revoked devices there", error)
