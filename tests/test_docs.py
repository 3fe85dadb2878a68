from pathlib import Path

import click

from edgecdl.cli import main
from edgecdl.config import Config

DOCS = Path(__file__).parent.parent / "docs"


def names(group, prefix):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from names(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}"


def test_every_command_is_documented():
    page = (DOCS / "commands.md").read_text()
    assert [name for name in names(main, "edgecdl") if f"`{name}" not in page] == []


def test_the_documented_configuration_is_the_default_one():
    assert Config().to_toml() in (DOCS / "configuration.md").read_text()
