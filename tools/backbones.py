"""Compare backbones by accuracy and by the time that they take for one image."""

import shutil
import timeit
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

import click

from edgecdl_runtime import Classifier
from tools.benchmark.runner import Runner
from tools.benchmark.setting import open_setting, setting_options
from tools.benchmark.suite import write_listing
from tools.common import Tool, markdown_table, remembered


def accuracy(runner: Runner) -> list[float]:
    """Fit a ridge head to all domains, export the model, and return each domain's accuracy."""
    folder, suite = runner.folder, runner.setting.suite
    shutil.rmtree(folder / "project", ignore_errors=True)
    project = runner.setting.new_project(folder / "project")
    entries = [entry for domain in suite.domains for entry in suite.train(domain)]
    listing = write_listing(entries, folder / "images.csv")
    project.learn(listing, "all", method="ridge", device=runner.device)
    project.export(folder / "model.onnx")
    return runner.score(project).accuracy


def milliseconds(model: Path) -> float:
    classifier = Classifier(model, "cpu")
    image = classifier.card.probes.images(classifier.card.image_size)[:1]
    return 1000 * median(timeit.repeat(lambda: classifier.backend.run(image), number=1, repeat=21))


@click.command(cls=Tool)
@setting_options
@click.option("-b", "names", multiple=True, required=True, help="A timm name. May be repeated.")
def main(names: Sequence[str], out: Path, device: str | None, **options: Any) -> None:
    """Score each frozen backbone on DOMAINS. Times are taken afresh in every call."""
    rows = []
    for name in names:
        setting = open_setting(out=out / name, **options | {"backbone": name})
        runner = Runner(setting, out / name, device)
        shares = remembered(runner.folder / "accuracy.json", name, accuracy, runner)
        points = [f"{100 * share:.1f}" for share in (*shares, mean(shares))]
        rows.append([name, *points, f"{milliseconds(out / name / 'model.onnx'):.1f}"])
    click.echo(markdown_table(["backbone", *options["domains"], "mean", "ms"], rows))


if __name__ == "__main__":
    main()
