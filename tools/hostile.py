"""Give the default `adapt` hostile streams, and see what the gate leaves current."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from edgecdl import RefusedError
from edgecdl.cli.common import PATH
from edgecdl.data.listing import Entry
from edgecdl_runtime.frames.folders import find_images
from edgecdl_runtime.frames.images import Pixels, prepare
from tools.benchmark.runner import Runner
from tools.benchmark.setting import Setting, open_setting, setting_options
from tools.benchmark.suite import write_listing
from tools.common import Tool, markdown_table, remembered

_FRAMES = 300


@dataclass(frozen=True)
class Stream:
    name: str
    images: list[Path]
    scored: list[Entry]  # test images in the same class mix; none if the stream has no class


def in_mix(entries: Sequence[Entry], weights: dict[str, float]) -> list[Entry]:
    """Return as many of the entries as fit, with classes in proportion to `weights`."""
    members = {name: [entry for entry in entries if entry.label == name] for name in weights}
    scale = min(len(members[name]) / weight for name, weight in weights.items())
    return [e for name, weight in weights.items() for e in members[name][: round(scale * weight)]]


def skewed_mixes(classes: int) -> dict[str, list[float]]:
    mixes = {"90% one class": [0.9, *[0.1 / (classes - 1)] * (classes - 1)]}
    if classes > 2:
        mixes |= {"two classes": [1, 1], "long tail": [0.5**rank for rank in range(classes)]}
    return mixes


def streams(setting: Setting, foreign: Path, folder: Path, seed: int) -> Iterator[Stream]:
    suite, draw, noise = setting.suite, random.Random(seed), np.random.default_rng(seed)
    first, *later = suite.domains
    classes = sorted({entry.label for entry in suite.train(first)})

    def skewed(title: str, domain: str, weights: Sequence[float]) -> Stream:
        mix = dict(zip(draw.sample(classes, len(weights)), weights, strict=True))
        images = [entry.path for entry in in_mix(suite.train(domain), mix)]
        return Stream(f"{domain}, {title}", images, in_mix(suite.scored(domain), mix))

    def drawn(title: str, frames: Iterator[Pixels], scored: list[Entry]) -> Stream:
        (folder / title).mkdir(parents=True, exist_ok=True)
        for number, frame in enumerate(frames):
            Image.fromarray(frame).save(folder / title / f"{number}.png")
        return Stream(title, find_images(folder / title), scored)

    def grainy(pixels: Pixels | int, grain: float) -> Iterator[Pixels]:
        shape = (setting.image_size, setting.image_size, 3)
        for _ in range(_FRAMES):
            yield (pixels + noise.normal(0, grain, shape)).clip(0, 255).astype(np.uint8)

    for domain in later:
        for title, weights in skewed_mixes(len(classes)).items():
            yield skewed(title, domain, weights)
    yield Stream(f"{first}, no drift", [e.path for e in suite.train(first)], suite.scored(first))
    own, scored = [entry.path for entry in suite.train(later[0])[:_FRAMES]], suite.scored(later[0])
    others = find_images(foreign)
    others = draw.sample(others, min(len(others), len(own)))
    yield Stream(f"{later[0]}, half foreign", own + others, scored)
    yield Stream("only foreign", others, [])
    yield Stream(f"{later[0]}, twenty images", own[:20], scored)
    yield drawn("one frame repeated", grainy(prepare(own[0], setting.image_size), 2), scored)
    yield drawn("black frames", grainy(0, 2), [])
    yield drawn("noise", grainy(128, 60), [])


def trial(runner: Runner, folder: Path, stream: Stream, seed: int) -> dict[str, Any]:
    """Adapt version 1 to a stream. Changes are in points, for the version left current."""
    project = runner.copy_source(folder, seed)
    try:
        project.adapt(stream.images, "hostile", device=runner.device, seed=seed)
    except RefusedError as error:
        return {"reasons": error.refusal.reasons, "stream": None, "first": None}

    def change(entries: list[Entry]) -> float:
        listing = write_listing(entries, runner.folder / "scored.csv")
        before = project.evaluate(listing, version=1, device=runner.device).accuracy
        return round(100 * (project.evaluate(listing, device=runner.device).accuracy - before), 1)

    suite = runner.setting.suite
    on_stream = change(stream.scored) if stream.scored else None
    return {"reasons": [], "stream": on_stream, "first": change(suite.scored(suite.domains[0]))}


@click.command(cls=Tool)
@setting_options
@click.option("--foreign", type=PATH, required=True, help="Images of none of the classes.")
@click.option("--seed", type=int, default=0, help="Seeds the rounds and picks the classes.")
@click.option("--only", default="", help="Run the streams whose names match this pattern.")
def main(foreign: Path, seed: int, only: str, device: str | None, **options: Any) -> None:
    """Learn the first of DOMAINS, then adapt that model to hostile streams made from them all."""
    folder: Path = options["out"] / f"hostile-{seed}"
    runner, rows = Runner(open_setting(**options), options["out"], device), []
    saved = folder / "results.json"
    for stream in streams(runner.setting, foreign, folder / "streams", seed):
        if not re.search(only, stream.name):
            continue
        found = remembered(saved, stream.name, trial, runner, folder, stream, seed)
        verdict = "refused" if found["reasons"] else "accepted"
        changes = ["-" if found[key] is None else f"{found[key]:+}" for key in ("stream", "first")]
        rows.append([stream.name, len(stream.images), verdict, *changes])
    click.echo(markdown_table(["stream", "images", "gate", "on it", "on the first domain"], rows))


if __name__ == "__main__":
    main()
