"""Decide from numbers whether a candidate may become current. No I/O, and no model.

Each rule returns its reasons for refusing, in plain words. Invariants:

- A domain is compared with its best score so far, so small losses cannot add up.
- A candidate's confidence is never evidence in its favour.
- A stream whose labels are in doubt is not trained on until a person has been asked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from edgecdl.config import Gate

_PLAIN_DOMAIN_LOSS, _PLAIN_CLASS_LOSS = 0.2, 0.75  # shares of guard images that need no test
_PLAIN_LOSS_IMAGES = 5

Names = NDArray[np.str_]
_Hits = NDArray[np.bool_]


@dataclass(frozen=True)
class GuardEvidence:
    """For each guard image of a domain: its class, and the class that each model gives it."""

    domain: str
    truth: Names
    best: Names
    now: Names


def sign_test(wins: int, losses: int) -> float:
    """Return the chance of so many wins among the pairs that differ, if each were a coin toss."""
    return float(binom.sf(wins - 1, wins + losses, 0.5))


def judge_size(different: int, config: Gate) -> list[str]:
    """Even with the gate off, a round needs an image."""
    if different >= (config.min_images if config.enabled else 1):
        return []
    return [
        f"The stream has too few different images: {different}, where a round needs "
        f"{config.min_images}. Gather more."
    ]


def judge_guard(domains: Sequence[GuardEvidence], risk: float) -> list[str]:
    """McNemar's exact test for each domain and, sharing its risk, for each of its classes.

    A class is judged by the images that have it and those that were given it, so a model that
    called everything by one name sets no record for that class. A guard set may be too small for
    any loss to pass the test, so a very large one is refused without it.
    """
    firsts = (next(_losses(found, risk), None) for found in domains)
    return list(filter(None, firsts))


def _losses(found: GuardEvidence, risk: float) -> Iterator[str]:
    best, now = found.best == found.truth, found.now == found.truth
    yield from _loss(found.domain, best, now, risk, _PLAIN_DOMAIN_LOSS)
    for name in (names := np.unique(found.truth)):
        part = (found.truth == name) | (found.best == name) | (found.now == name)
        title = f"{name} in {found.domain}"
        yield from _loss(title, best[part], now[part], risk / len(names), _PLAIN_CLASS_LOSS)


def _loss(title: str, best: _Hits, now: _Hits, risk: float, plain: float) -> Iterator[str]:
    chance = sign_test(int((best & ~now).sum()), int((now & ~best).sum()))
    if chance < risk or best.sum() - now.sum() >= max(_PLAIN_LOSS_IMAGES, plain * len(now)):
        yield (
            f"On {title}, {now.sum()} of {len(now)} guard images are right, down from "
            f"{best.sum()} at best (p = {chance:.1g})."
        )


def judge_labels(foreign: float, doubt: float, config: Gate) -> list[str]:
    """Take the share of a stream that is of no class, and the share of the rest in doubt."""
    unsure = (1 - foreign) * doubt
    if not config.enabled or (foreign < 1 and foreign + unsure <= config.max_doubt):
        return []
    if foreign < unsure:
        share = foreign + unsure
        return [f"The stream needs labels: the classes of {share:.0%} of its images are in doubt."]
    return [
        f"{foreign:.0%} of the images look like none of the classes. Check the camera; if they do "
        "belong, the stream needs labels."
    ]


def judge_changes(towards: int, away: int, config: Gate) -> list[str]:
    """Count the predictions that changed towards their pseudo-labels, and away from them."""
    if sign_test(away, towards) >= config.adapt_risk:
        return []
    return [
        f"It changes {away} predictions that the teacher and similar images support, and mends "
        f"only {towards}."
    ]
