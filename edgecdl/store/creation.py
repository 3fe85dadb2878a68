"""Make a new project."""

import tempfile
from pathlib import Path

from edgecdl.config import NO_TEACHER, TEACHER_SUFFIX, Config
from edgecdl.model.backbone import fetch
from edgecdl.model.teacher import load_teacher
from edgecdl.store import states
from edgecdl.store.devices import Devices
from edgecdl.store.layout import CONFIG_FILE, STORE
from edgecdl.store.library import Library
from edgecdl.store.migrations.settings import drop_retired_settings, migrate_settings
from edgecdl.store.versions import Versions
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.exchange import absolute
from edgecdl_runtime.system.files import write_atomically
from edgecdl_runtime.system.urls import is_url


def create_project(
    folder: Path,
    backbone: str,
    image_size: int,
    weights: Path | None,
    exchange: str | None,
    teacher: str | None,
) -> None:
    """The store appears whole, in one rename."""
    if (folder / STORE).exists():
        raise InputError(f"{folder / STORE} exists already; choose another folder")
    configured = (folder / CONFIG_FILE).exists()  # as in a clone, since git ignores the store
    if configured and (exchange or teacher):
        what = "exchange" if exchange else "teacher"
        raise InputError(f"{folder / CONFIG_FILE} exists already; set the {what} in it")
    config = Config(exchange=absolute(exchange, Path.cwd())) if exchange else Config()
    spec, pretrained = fetch(backbone, image_size, weights)
    if teacher:
        config = config.override(teacher={"model": _checked(teacher, image_size)})
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".init-", dir=folder) as scratch:
        staged = Path(scratch) / STORE
        staged.mkdir(mode=0o700)  # it will hold the key, and the user's images
        write_atomically(staged / ".gitignore", b"*\n")
        Versions.create(staged, spec, states.to_bytes(pretrained))
        Library(staged).create()
        Devices(staged).create_key()
        if configured:
            drop_retired_settings(folder / CONFIG_FILE)
            migrate_settings(folder / CONFIG_FILE, only_if_complete=True)
        else:
            write_atomically(folder / CONFIG_FILE, config.to_toml().encode())
        staged.rename(folder / STORE)
    if exchange and not is_url(exchange):
        Path(config.exchange).mkdir(parents=True, exist_ok=True)


def _checked(teacher: str, image_size: int) -> str:
    """A teacher that the user names must load now. The default is fetched when first needed."""
    if teacher.endswith(TEACHER_SUFFIX):
        teacher = str(Path(teacher).absolute())
    if teacher != NO_TEACHER:
        load_teacher(teacher, Path(), image_size)
    return teacher
