"""Bring a project that an earlier release stored up to the present schema. Needs no torch.

Every step can be repeated, and the schema is raised last. So a migration that is killed is finished
by whatever opens the project next.
"""

import logging
from pathlib import Path

from edgecdl.store.migrations.images import move_images
from edgecdl.store.migrations.settings import migrate_settings
from edgecdl.store.versions import ORIGIN, Foundation, Versions
from edgecdl_runtime.system.files import sole_writer, write_atomically

_log = logging.getLogger(__name__)


def migrate(store: Path, settings: Path) -> None:
    if Versions(store).origin.schema_number > 1:
        return
    with sole_writer(store):
        versions = Versions(store)
        if versions.origin.schema_number > 1:
            return
        _log.warning("upgrading %s: its images move to a library, which keeps all from now", store)
        migrate_settings(settings)
        move_images(store, versions)
        origin = Foundation(backbone=versions.backbone, pretrained=versions.origin.pretrained)
        write_atomically(store / ORIGIN, origin.to_json())
