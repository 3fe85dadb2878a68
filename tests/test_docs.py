import re
import shlex
from pathlib import Path

import click
import pytest

from edgecdl import Project
from edgecdl.cli import main
from edgecdl.config import Config
from tests.support import QUICK, SIZE, configure, run, run_json, write_domain, write_weights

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


@pytest.mark.parametrize(
    "page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    """As written, but for a tiny backbone and its settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGECDL_STATE", "state")
    for seed, (name, light) in enumerate(
        {"day": 1, "test": 1, "night": 0.7, "frames": 0.3}.items()
    ):
        write_domain(tmp_path / name, seed, light=light)
    weights = write_weights(tmp_path / "weights.safetensors", "test_resnet")
    first, *rest = re.findall(
        r"^edgecdl (.*)", (DOCS.parent / "README.md").read_text(), re.MULTILINE
    )
    run_json(
        *first.split(), "--backbone", "test_resnet", "--image-size", SIZE, "--weights", weights
    )
    configure(Project("belt"), **QUICK)
    for command in rest:
        result = run(*shlex.split(command))
        assert result.exit_code == 0, f"{command}: {result.output}"
    assert run_json("device", "sync")["installed"] == 2
    assert "gate-1" in (tmp_path / "report.html").read_text()
