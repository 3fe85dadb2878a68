"""The options that every benchmark takes, and the setting that they make."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import tomlkit
from tomlkit.exceptions import TOMLKitError

from edgecdl import Project
from edgecdl.cli.common import PATH, device_option
from edgecdl.config import Config
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.files import write_atomically
from edgecdl_runtime.system.records import Record
from tools.benchmark.suite import Suite

_PRESETS = Path(__file__).parent.parent / "presets"
BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
IMAGE_SIZE = 112
_SWITCHES = {
    "no_gate": ["gate.enabled=false"],
    "no_guard": ["memory.guard_share=0", "memory.held_back_share=0"],
    "no_replay": ["memory.replay_per_class=0"],
}


class Setting(Record):
    """All that the runs in one folder share."""

    suite: Suite
    backbone: str
    image_size: int
    weights: Path | None
    config: Config

    def new_project(self, folder: Path) -> Project:
        Project.init(folder, self.backbone, self.image_size, self.weights)
        return configure(folder, self.config)


def configure(folder: Path, config: Config) -> Project:
    write_atomically(folder / "edgecdl.toml", config.to_toml().encode())
    return Project(folder)


def apply(config: Config, assignments: Iterable[str]) -> Config:
    """Apply TOML assignments such as `learn.epochs=5`."""
    for assignment in assignments:
        try:
            config = config.override(**tomlkit.parse(assignment).unwrap())
        except (TOMLKitError, AttributeError):
            raise InputError(f"{assignment} is not TOML of the form section.key=value") from None
    return config


def setting_options(command: Callable[..., None]) -> Callable[..., None]:
    domains = click.argument("domains", nargs=-1, required=True)
    return click.argument("root", type=PATH)(domains(shared_options(command)))


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    presets = sorted(path.stem for path in _PRESETS.glob("*.toml"))
    for option in reversed(
        [
            click.option("--out", type=PATH, required=True, help="Name it again to resume."),
            click.option("--preset", type=click.Choice(presets), help="A paper's own settings."),
            click.option("--backbone", help=f"Default: {BACKBONE}."),
            click.option("--image-size", type=int, help=f"Default: {IMAGE_SIZE}."),
            click.option("--weights", type=PATH, help="In place of a download."),
            click.option("--set", "changes", multiple=True, help="Such as learn.epochs=5."),
            click.option("--no-gate", is_flag=True, help="Accept every candidate."),
            click.option("--no-guard", is_flag=True, help="Hold no image out of training."),
            click.option("--no-replay", is_flag=True, help="Keep no replay set."),
            click.option("--limit", type=click.IntRange(1), help="Most images in a round."),
            click.option(
                "--validation",
                type=click.FloatRange(0, 0.9),
                default=0.0,
                help="To tune: score on this share of the training images, not on the test set.",
            ),
            device_option,
        ]
    ):
        command = option(command)
    return command


def open_setting(root: Path, domains: Sequence[str], out: Path, **options: Any) -> Setting:
    """Return the setting, having checked that any results in `out` were made with the same."""
    if len(domains) < 2:
        raise InputError("a benchmark needs at least two domains; name them in order")
    suite = Suite(
        root=root.resolve(),
        domains=domains,
        limit=options["limit"],
        validation=options["validation"],
    )
    for domain in domains:  # a wrong name should not wait for the rounds before it
        suite.train(domain)
        suite.scored(domain)
    text = (_PRESETS / f"{options['preset']}.toml").read_bytes() if options["preset"] else ""
    preset = tomlkit.parse(text).unwrap()
    backbone, size = preset.pop("backbone", BACKBONE), preset.pop("image_size", IMAGE_SIZE)
    switches = [
        change for name, changes in _SWITCHES.items() if options[name] for change in changes
    ]
    setting = Setting(
        suite=suite,
        backbone=options["backbone"] or backbone,
        image_size=options["image_size"] or size,
        weights=options["weights"],
        config=apply(Config().override(**preset), [*switches, *options["changes"]]),
    )
    saved = out / "setting.json"
    if saved.exists() and Setting.read(saved).model_dump() != setting.model_dump():
        raise InputError(f"{out} holds results of another setting; name a new folder with --out")
    write_atomically(saved, setting.to_json())
    return setting
