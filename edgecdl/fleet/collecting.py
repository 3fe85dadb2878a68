"""Move packs from the exchange to the inbox.

Each is stored, then acknowledged, then removed, so a kill at any point loses none. What cannot be
trusted is set aside; its device, if it is a real one, finds it missing and sends it again.
"""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby

from edgecdl.fleet.mirroring import own_index
from edgecdl.fleet.pooling import flag, is_usable
from edgecdl.project import Project
from edgecdl.store.contacts import Judge
from edgecdl.store.revocations import share_revocations
from edgecdl_runtime.errors import EdgecdlError, ExchangeError, FormatError
from edgecdl_runtime.exchange import PACKS, SET_ASIDE, Exchange, receipt_path
from edgecdl_runtime.formats import pack
from edgecdl_runtime.formats.notices import Receipt
from edgecdl_runtime.formats.pack import MAIN_CAMERA
from edgecdl_runtime.statistics.drift import ResidualCovariance, drift
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import Statistics
from edgecdl_runtime.system.files import sha256

_log = logging.getLogger(__name__)
_KEPT_ASIDE = 100
_LEAST_ROOM = 16  # samples of a camera, however many there are


@dataclass
class Collected:
    packs: int = 0
    samples: int = 0
    duplicates: int = 0
    set_aside: list[str] = field(default_factory=list)  # the reasons
    flagged: dict[str, str] = field(default_factory=dict)  # by device


def collect(project: Project) -> Collected:
    found, config = Collected(), project.config.cycle
    with project.managing():
        exchange, key = project.exchange(), project.devices.signing_key()
        own_index(project, exchange)  # with an old key, it would set every pack aside
        share_revocations(project, exchange)
        judge = _judge(project)
        cameras = project.inbox.cameras()
        count = sum(len(cameras.get(name, [MAIN_CAMERA])) for name in project.devices.admitted())
        each = config.inbox_images // max(count, 1)
        room = min(max(each, _LEAST_ROOM), config.max_images)
        paths = [path for path in exchange.list(PACKS) if path.lower().endswith(pack.SUFFIX)]
        for _, folder in groupby(paths, lambda path: path.rpartition("/")[0]):
            senders = {path: _take(project, exchange, path, room, judge, found) for path in folder}
            try:
                for device in set(filter(None, senders.values())):
                    receipt = Receipt(device=device, packs=project.inbox.receipts(device))
                    exchange.write(receipt_path(device), receipt.to_bytes(key))
            except ExchangeError as error:
                _log.warning("%s; those packs will be acknowledged next time", error)
                continue
            for path in filter(senders.get, senders):
                with suppress(ExchangeError):  # it is another user's, whose device removes it
                    exchange.remove(path)
        _prune_set_aside(project, exchange)
    return found


def refresh(project: Project) -> None:
    """Collect for someone who only wants to look, and so is served even if that fails."""
    try:
        for reason in collect(project).set_aside:
            _log.warning("set aside: %s", reason)
    except (EdgecdlError, OSError) as error:
        _log.warning("this is as of the last collection, since %s", error)


def _judge(project: Project) -> Judge:
    """Judge drift as the device's status does: only by the statistics of the model that it runs."""

    @cache
    def known(release: int) -> tuple[Gmm, ResidualCovariance] | None:
        with suppress(EdgecdlError):  # its version is pruned or damaged
            if record := project.releases.records.get(release):
                gmm, covariance = project.versions.known(record.version)
                return record.rounded(gmm), covariance
        return None

    def judge(sent: Statistics, release: int | None) -> float:
        found = known(release or 0)
        return drift(sent.recent, *found) if found and sent.recent.is_like(found[0]) else 0.0

    return judge


def _take(
    project: Project, exchange: Exchange, path: str, room: int, judge: Judge, found: Collected
) -> str | None:
    """Return the pack's device, once the pack is in the inbox."""
    origin = ascii(path)[1:-1]
    try:
        if (data := exchange.read(path, pack.MAX_BYTES)) is None:
            return None
        opened = project.devices.open_pack(data, origin)
    except (FormatError, ExchangeError) as error:
        reason = str(error) if origin in str(error) else f"{origin}: {error}"
        found.set_aside.append(reason := reason.encode(errors="replace").decode())
        number = project.inbox.set_aside(reason, _KEPT_ASIDE)
        try:
            exchange.move(path, f"{SET_ASIDE}/{number}{pack.SUFFIX}")
        except ExchangeError as failure:
            _log.warning("%s stays where it is: %s", origin, failure)
        return None
    samples, flags = _sifted(opened, room, project.image_size)
    device = opened.manifest.device
    if (added := project.inbox.add(replace(opened, samples=samples), flags, room, judge)) is None:
        found.duplicates += 1
        return device
    found.packs, found.samples = found.packs + 1, found.samples + added
    for camera, fault in flags.items():
        found.flagged[device if camera == MAIN_CAMERA else f"{device}/{camera}"] = fault
    return device


def _sifted(opened: pack.Pack, room: int, size: int) -> tuple[list[pack.Sample], dict[str, str]]:
    """Return the usable samples, in a fair draw if they are too many, and the cameras' faults."""
    samples, flags, statistics = [], {}, opened.statistics
    shuffled = sorted(opened.samples, key=lambda sample: sha256(sample.image))
    for camera in sorted({*statistics, *(sample.camera for sample in shuffled)}):
        drawn = [sample for sample in shuffled if sample.camera == camera][:room]
        samples += (usable := [sample for sample in drawn if is_usable(sample, size)])
        if fault := flag(statistics.get(camera), len(drawn), len(usable)):
            flags[camera] = fault
    return samples, flags


def _prune_set_aside(project: Project, exchange: Exchange) -> None:
    kept = {str(entry.number) for entry in project.inbox.set_aside_files()}
    for path in exchange.list(SET_ASIDE):
        if (ours := re.fullmatch(rf"{SET_ASIDE}/(\d+)\.pack", path)) and ours[1] not in kept:
            exchange.remove(path)
