"""Shares with their counts and 90% intervals. Needs no torch."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from statistics import NormalDist

from edgecdl_runtime.system.records import Record

_Z = NormalDist().inv_cdf(0.95)


class Estimate(Record):
    value: float
    low: float
    high: float
    count: int  # of the labelled images that it rests on

    @classmethod
    def of(cls, share: float, count: int, independent: float | None = None) -> "Estimate":
        """Wilson's interval. Similar images are worth only so many `independent` ones."""
        if not (worth := count if independent is None else independent):
            return cls(value=share, low=0, high=1, count=count)
        prior = _Z**2 / worth
        middle = (share + prior / 2) / (1 + prior)
        reach = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
        low, high = min(share, max(middle - reach, 0)), max(share, min(middle + reach, 1))
        return cls(value=share, low=low, high=high, count=count)

    def __str__(self) -> str:
        low, high = math.floor(100 * self.low), math.ceil(100 * self.high)
        return f"{self.value:.1%} of {self.count} images (90% interval {low} to {high})"


def independent_count(groups: Iterable[Hashable]) -> float:
    """Kish's effective count, (Σ n)² / Σ n², if a group's images are all right or all wrong."""
    sizes = Counter(groups).values()
    return sum(sizes) ** 2 / max(sum(size**2 for size in sizes), 1)


def gain(changed: float, wins: int, losses: int, checked: int) -> Estimate:
    """Return one version's accuracy less another's.

    They differ only on the share of the images that `changed`. Of a fair sample of those that
    were `checked`, the later version `wins` some and loses some; on the rest both are wrong.
    """
    better = Estimate.of((1 + (wins - losses) / max(checked, 1)) / 2, checked)
    value, low, high = (changed * (2 * at - 1) for at in (better.value, better.low, better.high))
    return Estimate(value=value, low=low, high=high, count=checked)


def describe_gain(found: Estimate) -> str:
    return (
        f"{100 * found.value:+.1f} points (90% interval {100 * found.low:+.1f} to "
        f"{100 * found.high:+.1f}), by people's labels of {found.count} of the changed images"
    )
