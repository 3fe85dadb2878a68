"""Write a benchmark's results as JSON, as Markdown and as a plot."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

import numpy as np
from matplotlib.figure import Figure

from tools.benchmark.results import Run
from tools.benchmark.setting import Setting
from tools.common import markdown_table

_FIGURES = {"Ā": "average", "A_B": "last", "forgetting": "forgetting", "first lost": "first_loss"}


def write_report(folder: Path, setting: Setting, runs: Sequence[Run]) -> str:
    """Write `results.json`, `results.md` and `results.png`; return the Markdown's summary."""
    listed = [
        run.model_dump() | {name: getattr(run, name) for name in _FIGURES.values()} for run in runs
    ]
    results = {"setting": setting.model_dump(mode="json"), "runs": listed}
    (folder / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
    groups = {run.method: [other for other in runs if other.method == run.method] for run in runs}
    domains = setting.suite.domains
    header = ["method", "seeds", *domains, *_FIGURES, "refused", "s a round"]
    summary = markdown_table(header, [_summary(name, group) for name, group in groups.items()])
    matrices = [f"## {name}\n\n{_matrix(domains, group)}" for name, group in groups.items()]
    page = "\n\n".join([summary, "![Mean accuracy after each round](results.png)", *matrices])
    (folder / "results.md").write_text(page + "\n", encoding="utf-8")
    _plot(domains, groups).savefig(folder / "results.png", dpi=150)
    return summary


def _summary(name: str, runs: Sequence[Run]) -> list[object]:
    stages = [stage for run in runs for stage in run.stages[1:] or run.stages]
    final = np.mean([run.stages[-1].accuracy for run in runs], 0)
    return [
        name,
        len(runs),
        *(f"{100 * share:.1f}" for share in final),
        *(_spread([getattr(run, figure) for run in runs]) for figure in _FIGURES.values()),
        f"{sum(bool(stage.refused) for stage in stages)} of {len(stages)}",
        round(mean(stage.seconds for stage in stages)),
    ]


def _spread(shares: Sequence[float | None]) -> str:
    """Return the mean over seeds in points and, for several, their standard deviation."""
    points = [100 * share for share in shares if share is not None]
    if not points:
        return "-"
    return f"{mean(points):.1f}" + (f" ± {stdev(points):.1f}" if len(points) > 1 else "")


def _matrix(domains: Sequence[str], runs: Sequence[Run]) -> str:
    matrix = np.mean([[stage.accuracy for stage in run.stages] for run in runs], 0)
    rows = [
        [domains[stage.seen - 1], *(f"{100 * share:.1f}" for share in row)]
        for stage, row in zip(runs[0].stages, matrix, strict=True)
    ]
    return markdown_table(["after", *domains], rows)


def _plot(domains: Sequence[str], groups: dict[str, list[Run]]) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, runs in groups.items():
        curve = np.mean([[stage.accuracy for stage in run.stages] for run in runs], (0, 2))
        axes.plot([stage.seen for stage in runs[0].stages], 100 * curve, "o-", label=name)
    axes.set_xticks(range(1, len(domains) + 1), domains, parse_math=False)
    axes.set(xlabel="after the round on", ylabel="mean accuracy over all domains, %")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
