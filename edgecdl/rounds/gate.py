"""Decide from numbers whether a candidate may become current. No I/O, and no model.

Each rule returns its reasons for refusing, in plain words. Invariants:

- A domain is compared with its best score so far, so small losses cannot add up.
- A candidate's confidence is never evidence in its favour.
- Where nothing can verify a risky change, the candidate is refused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from edgecdl.config import Gate

_TEACHER_RISK = 0.001  # strict, since a teacher can share a mistake
_MAX_OVERTURNED = 0.02  # share of a stream
_COLLAPSE = 0.5  # share of its evenness that a candidate must keep on held-back images
_NOTABLE_EVENNESS = 0.3  # below this, a few images can halve it
_PLAIN_DOMAIN_LOSS, _PLAIN_CLASS_LOSS = 0.2, 0.75  # shares of guard images that need no test
_PLAIN_LOSS_IMAGES = 5
_FEWEST = 20  # held-back or guard images that can show anything

_Hits = NDArray[np.bool_]


@dataclass(frozen=True)
class GuardEvidence:
    """For each guard image of a domain: its class, and the class that each model gives it."""

    domain: str
    truth: NDArray[np.str_]
    best: NDArray[np.str_]
    now: NDArray[np.str_]


@dataclass(frozen=True)
class StreamEvidence:
    guarded: int  # guard images of its domain, in the classes that the candidate predicts
    evenness: float  # of the candidate's predictions, less a margin if the stream is short
    held_back: int
    held_back_evenness: tuple[float, float]  # the current version's, then the candidate's
    overturned: float  # share of the images that the current version was sure of, now changed
    teacher: tuple[int, int]  # changed predictions where it sides with, and against, the candidate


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


def judge_stream(found: StreamEvidence, config: Gate) -> list[str]:
    reasons = []
    before, after = found.held_back_evenness
    if found.held_back >= _FEWEST and before >= _NOTABLE_EVENNESS and after < _COLLAPSE * before:
        reasons.append("Its predictions on the held-back images collapse onto a few classes.")
    if found.overturned > _MAX_OVERTURNED:
        reasons.append(
            f"It overturns predictions that the current version is sure of, on "
            f"{found.overturned:.0%} of the stream."
        )
    supported = found.guarded >= _FEWEST or sign_test(*found.teacher) < _TEACHER_RISK
    if found.evenness < config.min_breadth and not supported:
        reasons.append(
            "The stream seems to hold only a few of the classes, or none, and nothing shows that "
            "the candidate is better on it. Gather a wider mix, or label some of it for `learn`."
        )
    return reasons
