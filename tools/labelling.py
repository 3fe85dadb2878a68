"""Ablate the labelling: score its labels on the streams' own training images, with no round."""

import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import click
import torch
from torch import Tensor

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl.config import Config
from edgecdl.data.sets import Images
from edgecdl.labelling.choice import most_useful
from edgecdl.methods import neighbours, opinions, pseudo_labels
from edgecdl.methods.opinions import Knowledge
from edgecdl.methods.pseudo_labels import PseudoLabels, Stream
from edgecdl.model.inference import embed_all
from edgecdl.rounds.gate import judge_labels
from edgecdl.rounds.teaching import Teaching
from edgecdl.store.inputs import read_labelled
from edgecdl.store.training import open_teacher, open_version
from tools.benchmark.field import SUITES
from tools.benchmark.runner import Runner
from tools.benchmark.setting import open_setting, shared_options
from tools.common import Tool, markdown_table
from tools.hostile import skewed_mixes

_ANSWERS = 30
_MODULES = (neighbours, opinions, pseudo_labels)
_VARIANTS: dict[str, list[float]] = {  # settings and constants, with the values that are tried
    "balance": [0, 0.8],
    "neighbours": [4, 20],
    "max_doubt": [0.2, 1],
    "_SPREAD": [0, 0.95],
    "_PROBE_FREEDOM": [1, 1000],
    "_FLOOR": [-2, -100],
    "_NAMES_POWER": [1, 1000],
    "_SHARPNESS": [1, 8],
    "_ANSWER_NOISE": [0.01, 1],
    "_FOREIGN_BELOW": [0, 0.35],
}


@dataclass(frozen=True)
class Case:
    stream: Stream
    truth: Tensor  # only to score by, and to answer questions from
    knowledge: Knowledge

    def label(self, config: Config, asked: Tensor | None = None) -> PseudoLabels:
        answers = self.stream.answers.clone()
        if asked is not None:
            answers[asked] = self.truth[asked]
        stream = replace(self.stream, answers=answers)
        return pseudo_labels.pseudo_labels(stream, self.knowledge, config.ldaucid_plus)

    def right(self, labels: Tensor) -> float:
        return 100 * float((labels == self.truth).float().mean())

    def gain(self, config: Config) -> float:
        """Return the labels' points over the student's; none if the gate asks for labels."""
        found = self.label(config)
        if judge_labels(float(found.foreign.float().mean()), found.doubt, config.gate):
            return 0.0
        return self.right(found.labels) - self.right(self.stream.logits.argmax(1))

    def skewed(self, draw: random.Random) -> Iterator["Case"]:
        counts = self.truth.bincount()
        for weights in skewed_mixes(len(counts)).values():
            classes = draw.sample(range(len(counts)), len(weights))
            mix = dict(zip(classes, weights, strict=True))
            scale = min(int(counts[label]) / mix[label] for label in classes[:2])
            parts = [(self.truth == c).nonzero()[: round(scale * w), 0] for c, w in mix.items()]
            if len(rows := torch.cat(parts)) >= Config().gate.min_images:
                yield Case(self.stream[rows], self.truth[rows], self.knowledge)


def read_case(project: Project, folder: Path, teacher: str | None) -> Case:
    arrivals = read_labelled(project, folder, "stream")
    state, sets = open_version(project, 1, arrivals.pictures)
    model, images = state.model, Images.at(arrivals.pictures, arrivals.keys)
    config = project.config.override(teacher={"model": teacher})
    teaching = Teaching(open_teacher(project, config), sets, config)
    stream = teaching.stream(model, "", images, embed_all(model, images), torch.ones(len(images)))
    truth = [model.head.classes.index(arrivals.origins[key].label) for key in arrivals.keys]
    return Case(stream, torch.tensor(truth), teaching.knowledge(""))


def score(cases: list[Case], skewed: list[Case], change: Mapping[str, float]) -> list[str]:
    config = Config().override(
        ldaucid_plus={key: change.get(key) for key in ("balance", "neighbours")},
        gate={"max_doubt": change.get("max_doubt")},
    )
    with ExitStack() as patches:
        for module in _MODULES:
            for name in filter(str.isupper, change.keys() & vars(module).keys()):
                patches.enter_context(patch.object(module, name, change[name]))
        fresh = {id(case.knowledge): replace(case.knowledge) for case in cases}  # it caches
        cases, skewed = (
            [replace(case, knowledge=fresh[id(case.knowledge)]) for case in part]
            for part in (cases, skewed)
        )
        gains = [case.gain(config) for case in skewed]
        figures = [mean(case.gain(config) for case in cases), mean(gains), min(gains)]
        answered = [_answered(case, config, seed) for case in cases for seed in range(3)]
    return [f"{x:+.1f}" for x in figures] + [f"{mean(x):.1f}" for x in zip(*answered, strict=True)]


def _answered(case: Case, config: Config, seed: int) -> tuple[float, float, float]:
    """Return the accuracy after chosen answers, its gap from their confidence, and after random."""
    asked = most_useful(case.stream.features(), case.label(config).confidence, _ANSWERS, seed)
    drawn = torch.randperm(len(case.truth), generator=torch.Generator().manual_seed(seed))
    chosen, by_chance = (case.label(config, rows) for rows in (asked, drawn[:_ANSWERS]))
    right = case.right(chosen.labels)
    return right, abs(right - 100 * float(chosen.confidence.mean())), case.right(by_chance.labels)


@click.command(cls=Tool)
@click.argument("root", type=PATH)
@shared_options
@click.option("--suite", "suites", type=click.Choice(list(SUITES)), multiple=True)
@click.option("--teacher", help="Label with another, or with none.")
def main(
    root: Path,
    out: Path,
    suites: list[str],
    teacher: str | None,
    device: str | None,
    **options: Any,
) -> None:
    """Label the field suites' new domains from their source models. --out is the benchmark's."""
    cases = []
    for name in suites or SUITES:
        domains = SUITES[name]
        runner = Runner(
            open_setting(root / name, domains, out / name, **options), out / name, device
        )
        project = runner.copy_source(out / name / "labelling", 0)
        cases += [
            read_case(project, root / name / domain / "train", teacher) for domain in domains[1:]
        ]
    draw = random.Random(0)
    skewed = [part for case in cases for _ in range(3) for part in case.skewed(draw)]
    changes = [{}, *({name: value} for name, values in _VARIANTS.items() for value in values)]
    rows = [
        [
            ", ".join(f"{k} = {v}" for k, v in change.items()) or "default",
            *score(cases, skewed, change),
        ]
        for change in changes
    ]
    student = mean(case.right(case.stream.logits.argmax(1)) for case in cases)
    click.echo(f"The student is right on {student:.1f}%. There are {len(skewed)} skewed streams.\n")
    header = ["", "gain", "skewed: mean", "worst", "30 answers", "confidence's gap", "30 random"]
    click.echo(markdown_table(header, rows))


if __name__ == "__main__":
    main()
