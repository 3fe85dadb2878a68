import re
import shlex
from pathlib import Path

import click
import pytest
from PIL import Image

from edgecdl import Project, methods
from edgecdl.cli import main
from edgecdl.config import Config
from tests.support import QUICK, SIZE, configure, frames, run, run_json, write_domain, write_weights

DOCS = Path(__file__).parent.parent / "docs"


def commands(group, prefix):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")
        if not isinstance(command, click.Group) or command.invoke_without_command:
            yield f"{prefix} {name}", command


def python_in(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The folders that the manual names. `init` makes a tiny backbone, with settings to suit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("EDGECDL_STATE", raising=False)
    lights = {"day": 1, "test": 1, "night": 0.8, "frames": 0.5}
    for seed, (name, light) in enumerate(lights.items()):
        write_domain(tmp_path / name, seed, light=light)
    weights, init = write_weights(tmp_path / "weights.safetensors", "test_resnet"), Project.init

    def tiny(folder, **_):
        return configure(init(folder, "test_resnet", SIZE, weights, teacher="none"), **QUICK)

    monkeypatch.setattr(Project, "init", tiny)
    return tmp_path


def test_every_command_and_option_is_documented():
    """An option may be on the page of commands, or on another that speaks of its command."""
    reference = (DOCS / "commands.md").read_text()
    pages = [path.read_text() for path in DOCS.glob("*.md")]
    for name, command in commands(main, "edgecdl"):
        assert re.search(f"`{name}[ `]", reference)
        own = [page for page in pages if name.removeprefix("edgecdl ") in page]
        words = set(re.findall(r"[\w-]+", " ".join(own)))
        options = [param for param in command.params if isinstance(param, click.Option)]
        assert [option.opts for option in options if not words & set(option.opts)] == []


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


def test_the_readmes_commands_run(desk):
    for command in re.findall(
        r"^edgecdl (.*)", (DOCS.parent / "README.md").read_text(), re.MULTILINE
    ):
        result = run(*shlex.split(command, comments=True))
        assert result.exit_code == 0, f"{command}: {result.output}"
    assert run_json("device", "sync")["installed"] == 2
    assert "gate-1" in (desk / "report.html").read_text()


def test_the_python_pages_examples_run(desk, capsys):
    host, classifier, device, fleet = python_in("python.md")
    names = {"frames": [frame[..., ::-1] for frame in frames(0, 2, ["columns"])]}
    exec(host, names)
    Image.open(desk / "test/rows/0.png").save("frame.jpg")
    names["project"].enroll("gate-1", "gate-1.json")
    run_json("device", "init", "gate-1.json")
    run_json("device", "install", "belt.edgecdl")
    capsys.readouterr()
    for example in (classifier, device, fleet):
        exec(example, names)
    printed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert printed == ["rows", "columns", "columns", "[('field',"]


def test_the_example_of_a_new_method_trains(project, dusk, monkeypatch):
    exec(*python_in("architecture.md"), names := {})
    monkeypatch.setitem(methods.ADAPT, "entropy", names["adapt"])
    version = configure(project, gate={"enabled": False}).adapt(dusk, "dusk", method="entropy")
    assert version.contents.backbone != project.log()[0].contents.backbone
