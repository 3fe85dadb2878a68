"""Adapt to the same domains again and again, and watch accuracy and the project's size."""

import json
import random
from contextlib import suppress
from pathlib import Path
from statistics import mean
from typing import Any

import click

from edgecdl import Project, RefusedError
from edgecdl_runtime.system.files import write_atomically
from tools.benchmark.runner import Runner
from tools.benchmark.setting import open_setting, setting_options
from tools.common import Tool, log, markdown_table


def one_round(runner: Runner, folder: Path, number: int, share: float, seed: int) -> dict[str, Any]:
    """Run round `number`. After its first time, a domain gives a random `share` of its images."""
    suite, project = runner.setting.suite, Project(folder / "project")
    domain = suite.domains[(number - 1) % len(suite.domains)]
    images = [entry.path for entry in suite.train(domain)]
    if number > len(suite.domains):
        images = random.Random(f"{seed} {number}").sample(images, round(share * len(images)))
    with suppress(RefusedError):
        project.adapt(images, domain, device=runner.device, seed=seed + number)
    size = sum(path.stat().st_size for path in project.folder.rglob("*") if path.is_file())
    return {"round": number, "version": project.versions.current(), "MB": round(size / 1e6)}


@click.command(cls=Tool)
@setting_options
@click.option("--rounds", type=click.IntRange(2), default=30, help="The first is labelled.")
@click.option("--share", type=click.FloatRange(0, 1), default=0.5, help="Of a recurring domain.")
@click.option("--seed", type=int, default=0)
def main(rounds: int, share: float, seed: int, device: str | None, **options: Any) -> None:
    """Learn the first of DOMAINS, then adapt to each in turn, round and round."""
    folder: Path = options["out"] / f"recurring-{seed}-{share}"
    saved = folder / "results.json"
    results = json.loads(saved.read_bytes()) if saved.exists() else []
    runner = Runner(open_setting(**options), options["out"], device)
    if results:
        Project(folder / "project").revert(results[-1]["version"])
    else:
        runner.copy_source(folder, seed)
    for number in range(len(results) + 2, rounds + 1):
        found = one_round(runner, folder, number, share, seed)
        if number % len(runner.setting.suite.domains) == 0 or number == rounds:
            found["accuracy"] = runner.score(Project(folder / "project")).accuracy
        log.info("%s", found)
        results.append(found)
        write_atomically(saved, json.dumps(results, indent=1).encode())
    rows = [
        [found["round"], found["version"], found["MB"]]
        + [f"{100 * part:.1f}" for part in (*found["accuracy"], mean(found["accuracy"]))]
        for found in results
        if "accuracy" in found
    ]
    click.echo(markdown_table(["round", "version", "MB", *options["domains"], "mean"], rows))


if __name__ == "__main__":
    main()
