"""Adapt from a device's buffer, and from as many frames drawn uniformly from the same stream."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from edgecdl import Project, RefusedError
from edgecdl_runtime.frames.images import prepare
from tools.benchmark.runner import Runner
from tools.benchmark.setting import configure, open_setting, setting_options
from tools.benchmark.suite import write_listing
from tools.common import Tool, markdown_table, remembered
from tools.device.common import lingering, new_device

_SAMPLES = 500
_SKEW = 0.95
_RUNS = 20


def record(runner: Runner, project: Project, domain: str, folder: Path, seed: int) -> str:
    """Write `buffer.pack` and `uniform/`; return the class that fills most of the stream.

    That class's images linger, in long runs. Between runs, the others pass for one frame each.
    """
    random, entries = np.random.default_rng(seed), runner.setting.suite.train(domain)
    common, size = entries[seed].label, runner.setting.image_size
    usual, rare = (
        [prepare(entry.path, size) for entry in entries if (entry.label == common) == wanted]
        for wanted in (True, False)
    )
    length = round(len(rare) * _SKEW / (1 - _SKEW) / _RUNS)
    stream = [
        frame
        for run in range(_RUNS)
        for frame in (*lingering(usual[run::_RUNS], length, random), *rare[run::_RUNS])
    ]
    bundle = project.export(folder / "model.edgecdl").path
    with new_device(project, bundle, folder / "state", max_samples=_SAMPLES) as device:
        for frame in stream:
            device.predict(frame)
        device.pack(folder / "buffer.pack")
    (folder / "uniform").mkdir()
    for index in random.choice(len(stream), _SAMPLES, replace=False):
        Image.fromarray(stream[index]).save(folder / f"uniform/{index}.png")
    return common


def compare(runner: Runner, domain: str, seed: int) -> dict[str, list[float]]:
    """Return, for each way, the balanced accuracy and the accuracy in the stream's class mix."""
    shutil.rmtree(folder := runner.folder / "selection", ignore_errors=True)
    project, config = runner.copy_source(folder, seed), runner.setting.config
    common = record(runner, project, domain, folder, seed)
    listing = write_listing(runner.setting.suite.scored(domain), folder / "scored.csv")

    def scores(data: str | None, *, gated: bool = True) -> list[float]:
        copy = shutil.copytree(project.folder, folder / f"{data}, gated: {gated}")
        configured = configure(copy, config.override(gate={"enabled": gated}))
        if data:
            with suppress(RefusedError):
                configured.adapt(folder / data, domain, device=runner.device, seed=seed)
        found = configured.evaluate(listing, device=runner.device)
        others = [share for name, share in found.per_class.items() if name != common]
        in_mix = _SKEW * found.per_class[common] + (1 - _SKEW) * float(np.mean(others))
        return [found.balanced_accuracy, in_mix]

    return {
        "before": scores(None),
        "uniform": scores("uniform"),
        "uniform, no gate": scores("uniform", gated=False),
        "buffer": scores("buffer.pack"),
    }


@click.command(cls=Tool)
@setting_options
@click.option("--seed", type=int, default=0)
def main(seed: int, device: str | None, **options: Any) -> None:
    """Learn the first of DOMAINS; make from each other a stream that is 95% one class."""
    runner = Runner(open_setting(**options), options["out"], device)
    saved = runner.folder / f"selection-{seed}.json"
    results = {
        domain: remembered(saved, domain, compare, runner, domain, seed)
        for domain in options["domains"][1:]
    }
    rows = [
        [name, *(f"{100 * even:.1f} / {100 * mixed:.1f}" for even, mixed in found.values())]
        for name, found in results.items()
    ]
    click.echo(markdown_table(["balanced / in its mix", *next(iter(results.values()))], rows))


if __name__ == "__main__":
    main()
