"""What a few labels buy: those that `label export` chooses, against as many random ones."""

import random
import shutil
from contextlib import suppress
from pathlib import Path
from statistics import mean
from typing import Any

import click

from edgecdl import Project, RefusedError
from edgecdl.demo.answers import answer
from edgecdl.labelling import export_labels, import_labels
from tools.benchmark.runner import Runner
from tools.benchmark.setting import open_setting, setting_options
from tools.benchmark.suite import write_listing
from tools.common import Tool, markdown_table, remembered


def compare(runner: Runner, count: int, seed: int) -> dict[str, float]:
    """Adapt to the last domain without labels, then answer with the data set's own labels."""
    suite, folder = runner.setting.suite, runner.folder / "labels"
    shutil.rmtree(folder, ignore_errors=True)
    project, domain, device = runner.copy_source(folder, seed), suite.domains[-1], runner.device
    paths = [entry.path for entry in suite.train(domain)]
    listing = write_listing(suite.scored(domain), folder / "scored.csv")
    with suppress(RefusedError):
        project.adapt(paths, domain, device=device, seed=seed)
    scores = {"no labels": project.evaluate(listing).accuracy}
    pools: dict[str, list[Path]] = {
        "random": random.Random(seed).sample(paths, count),
        "chosen": paths,
    }
    for name, pool in pools.items():
        copy = Project(shutil.copytree(project.folder, folder / f"{name} project"))
        export_labels(copy, folder / name, pool, domain=domain, count=count, random=0, seed=seed)
        answer(folder / name, suite.train(domain))
        with suppress(RefusedError):
            import_labels(copy, folder / name, device=device, seed=seed)
        scores[name] = copy.evaluate(listing).accuracy
    return scores


@click.command(cls=Tool)
@setting_options
@click.option("-n", "count", type=click.IntRange(1), default=50)
@click.option("-s", "--seed", "seeds", type=int, multiple=True, default=[0])
def main(count: int, seeds: list[int], device: str | None, **options: Any) -> None:
    """Learn the first of DOMAINS, and label a few images of the last."""
    runner = Runner(open_setting(**options), options["out"], device)
    saved = runner.folder / f"labels-{count}.json"
    found = [remembered(saved, seed, compare, runner, count, seed) for seed in seeds]
    points = {name: [100 * run[name] for run in found] for name in found[0]}
    rows = [[name, *(f"{p:.1f}" for p in (*row, mean(row)))] for name, row in points.items()]
    click.echo(markdown_table(["labels", *(f"seed {seed}" for seed in seeds), "mean"], rows))


if __name__ == "__main__":
    main()
