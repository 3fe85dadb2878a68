"""Bring a project that an earlier release stored up to the present schema. Needs no torch.

Every step can be repeated, and the schema is raised last. So a migration that is killed is finished
by whatever opens the project next.
"""

import logging
from pathlib import Path

from edgecdl.store.migrations.fleet import record_offers, renew_thumbnails
from edgecdl.store.migrations.images import move_images
from edgecdl.store.migrations.settings import drop_retired_settings, migrate_settings
from edgecdl.store.versions import ORIGIN, Foundation, Versions
from edgecdl_runtime.system.files import sole_writer, write_atomically

_log = logging.getLogger(__name__)
_SCHEMA = Foundation.model_fields["schema_number"].default


def migrate(store: Path, settings: Path) -> None:
    if Versions(store).origin.schema_number == _SCHEMA:
        return
    with sole_writer(store):
        versions = Versions(store)
        drop_retired_settings(settings)
        if versions.origin.schema_number == 1:
            _log.warning("upgrading %s: its images move to a library, which keeps them all", store)
            migrate_settings(settings)
            move_images(store, versions)
        renew_thumbnails(store, versions.backbone.image_size)
        record_offers(store, versions)
        origin = Foundation(backbone=versions.backbone, pretrained=versions.origin.pretrained)
        write_atomically(store / ORIGIN, origin.to_json())
