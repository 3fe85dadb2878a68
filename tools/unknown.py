"""Measure `unknown`: how well it picks out foreign images, and how many known ones it flags."""

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from sklearn.metrics import roc_auc_score

from edgecdl.cli.common import PATH
from edgecdl_runtime import Classifier
from edgecdl_runtime.frames.folders import find_images
from tools.common import Tool, markdown_table


def scores(classifier: Classifier, folder: Path) -> np.ndarray:
    """Return, for each image: whether it is flagged, its novelty, and 1 − its largest softmax."""
    predictions = [classifier.predict(path) for path in find_images(folder)]
    novelty = classifier.card.gmm.novelty(np.stack([found.embedding for found in predictions]))
    flags, doubts = zip(
        *((found.unknown, 1 - found.confidence) for found in predictions), strict=True
    )
    return np.array([flags, novelty, doubts])


def aurocs(known: np.ndarray, foreign: np.ndarray) -> list[float]:
    truth = [0] * known.shape[1] + [1] * foreign.shape[1]
    return [roc_auc_score(truth, row) for row in np.hstack([known, foreign])[1:]]


@click.command(cls=Tool)
@click.argument("model", type=PATH)
@click.argument("known", type=PATH, nargs=-1, required=True)
@click.option("--foreign", type=PATH, required=True, help="Images of none of the classes.")
def main(model: Path, known: Sequence[Path], foreign: Path) -> None:
    """Run an exported MODEL on the test folders of the domains that it has met, KNOWN."""
    classifier = Classifier(model, "cpu")
    others = scores(classifier, foreign)
    found = {folder: scores(classifier, folder) for folder in known}
    rows = [
        [folder, f"{100 * own[0].mean():.1f}", *(f"{area:.3f}" for area in aurocs(own, others))]
        for folder, own in found.items()
    ]
    rows.append([foreign, f"{100 * others[0].mean():.1f}", "-", "-"])
    click.echo(markdown_table(["images", "flagged, %", "AUROC", "of maximum softmax"], rows))


if __name__ == "__main__":
    main()
