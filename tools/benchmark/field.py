"""The field benchmark: five suites of real cameras, each from one labelled domain to new ones."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import click

from edgecdl.cli.common import PATH
from tools.benchmark.results import Run, Scores
from tools.benchmark.runner import Runner
from tools.benchmark.setting import open_setting, shared_options
from tools.common import Tool, markdown_table

SUITES = {  # the first domain of each is the labelled one
    "street": ["day", "dusk"],
    "parking": ["vsb_day", "pklot_ufpr05", "vsb_night"],
    "lights": ["simulator", "road_mit"],
    "solar": ["mono", "poly"],
    "meters": ["gas_gmt", "water_techem", "water_lcd_metrona", "water_dim_pp"],
}
_METHODS = ("none", "tent", "roid", "shot", "shot+", "ldaucid+", "duct+")
_LEGEND = (
    "Test scores in % after the last round. Methods of `learn`, such as `duct+`, have every label; "
    "the others have the first domain's. Only this project's own methods run behind the gate."
)
_FIGURES = {
    "accuracy": "Accuracy",
    "balanced": "Balanced accuracy",
    "calibration_error": "Calibration error (ECE)",
}

_Results = dict[str, dict[str, list[Run]]]  # each seed's run, by suite and then by column


@click.command(cls=Tool)
@click.argument("root", type=PATH)
@shared_options
@click.option("--suite", "suites", type=click.Choice(list(SUITES)), multiple=True)
@click.option("-m", "--method", "labels", multiple=True, default=_METHODS, help="May be repeated.")
@click.option("-s", "--seed", "seeds", type=int, multiple=True, default=[0], help="Likewise.")
@click.option("--answers", type=click.IntRange(1), help="Then answer so many in each new domain.")
@click.option("--random-answers", is_flag=True, help="Also try as many random questions.")
@click.option("--try-refused", is_flag=True, help="Score refused rounds too, with the gate off.")
def main(
    root: Path,
    out: Path,
    suites: list[str],
    labels: list[str],
    seeds: list[int],
    answers: int | None,
    random_answers: bool,
    try_refused: bool,
    device: str | None,
    **options: Any,
) -> None:
    """Run each method on the suites under ROOT/<suite>/<domain>/{train,test}/<class>.

    The answers follow the default unlabelled method's run, through `label export` and `import`.
    """
    runners = {
        name: Runner(
            open_setting(root / name, domains, out / name, **options),
            out / name,
            device,
            try_refused,
        )
        for name, domains in SUITES.items()
        if name in suites or not suites
    }
    results: _Results = {}
    for name, runner in runners.items():
        for label in labels:
            runner.check(label)
        columns = [[runner.run(label, seed) for seed in seeds] for label in labels]
        if answers:
            default = runner.setting.config.adapt.method
            columns += [
                [runner.run_with_answers(default, seed, answers, chosen) for seed in seeds]
                for chosen in ((True, False) if random_answers else (True,))
            ]
        results[name] = {runs[0].method: runs for runs in columns}
    listed = {
        name: [run.model_dump() for runs in columns.values() for run in runs]
        for name, columns in results.items()
    }
    (out / "results.json").write_text(json.dumps(listed, indent=1), encoding="utf-8")
    (out / "results.md").write_text(page := report(results), encoding="utf-8")
    click.echo(page)


def report(results: _Results) -> str:
    parts = [_LEGEND]
    parts += [f"## {title}\n\n{_table(results, figure)}" for figure, title in _FIGURES.items()]
    parts.append(f"## Safety\n\n{_safety(results)}")
    if rows := list(_refusals(results)):
        header = ["refused round", "method", "seed", "domain", "as it stayed", "if accepted"]
        parts.append(f"## Refused rounds: accuracy / balanced\n\n{markdown_table(header, rows)}")
    return "\n\n".join(parts) + "\n"


def _table(results: _Results, figure: str) -> str:
    """Give the figure after the last round, as a mean over the seeds."""
    new: dict[str, list[float]] = {}
    labelled: dict[str, list[float]] = {}
    for suite, columns in results.items():
        for place, domain in enumerate(SUITES[suite]):
            (new if place else labelled)[f"{suite}/{domain}"] = [
                mean(getattr(run.stages[-1], figure)[place] for run in runs)
                for runs in columns.values()
            ]
    rows = {**new, "mean of new domains": _means(new), **labelled}
    rows["mean of labelled domains"] = _means(labelled)
    cells = [[name, *(f"{100 * share:.1f}" for share in row)] for name, row in rows.items()]
    return markdown_table(["domain", *next(iter(results.values()))], cells)


def _safety(results: _Results) -> str:
    """Give the worst loss on a domain against the first model, and how the intervals held."""
    rows = []
    for method in next(iter(results.values())):
        runs = [run for columns in results.values() for run in columns[method]]
        losses = (
            run.stages[0].accuracy[domain] - stage.accuracy[domain]
            for run in runs
            for stage in run.stages
            for domain in range(stage.seen)
        )
        held = [
            interval[0] <= accuracy <= interval[1]
            for run in runs
            for stage in {stage.version: stage for stage in run.stages}.values()
            for interval, accuracy in zip(stage.intervals, stage.accuracy, strict=True)
            if interval
        ]
        rows.append([method, f"{100 * max(losses):.1f}", f"{sum(held)} of {len(held)}"])
    return markdown_table(["method", "worst loss", "intervals that hold the test accuracy"], rows)


def _means(rows: dict[str, list[float]]) -> list[float]:
    return [mean(column) for column in zip(*rows.values(), strict=True)]


def _refusals(results: _Results) -> Iterator[Sequence[object]]:
    """Yield each refused candidate's scores on its own domain and on the labelled one."""
    for suite, columns in results.items():
        domains = SUITES[suite]
        for run in (run for runs in columns.values() for run in runs):
            own = run.stages[len(domains) :] or run.stages[1:]  # the answers' rounds, if it has any
            for place, stage in enumerate(own, 1):
                if stage.if_accepted:
                    for at in (place, 0):
                        scores = (_both(found, at) for found in (stage, stage.if_accepted))
                        title = f"{suite}/{domains[place]}"
                        yield [title, run.method, run.seed, domains[at], *scores]


def _both(scores: Scores, domain: int) -> str:
    return f"{100 * scores.accuracy[domain]:.1f} / {100 * scores.balanced[domain]:.1f}"


if __name__ == "__main__":
    main()
