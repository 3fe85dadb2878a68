"""What a device knows of all the frames that one model has classified, in constant memory."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import Field, model_validator

from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.system.records import Array, Record

WINDOW = 64  # distinct frames after which an earlier one's weight in `recent` has fallen to 1/e


class Statistics(Record):
    """A frame is distinct if it is not blank, nor a near-duplicate of one seen lately."""

    frames: Gmm  # of every frame
    distinct: Array  # (C,) how many of each predicted class were distinct
    blank: int
    frozen: int  # the same as the frame before, to the bit
    recent: Gmm  # of the distinct frames, fading
    peak: Annotated[float, Field(allow_inf_nan=False)]  # the highest drift that `recent` has shown

    @model_validator(mode="after")
    def _is_whole(self) -> "Statistics":
        frames, recent = self.frames, self.recent
        if not frames.is_like(recent) or self.distinct.shape != frames.counts.shape:
            raise ValueError("its parts do not fit together")
        if min(part.min(initial=0) for part in (self.distinct, frames.counts, recent.counts)) < 0:
            raise ValueError("it has a negative count")
        return self

    @property
    def model(self) -> str:
        return self.frames.model

    @property
    def count(self) -> int:
        return int(self.frames.counts.sum())

    def after(self, earlier: "Statistics | None") -> "Statistics":
        """Join these to the statistics of the frames before. Those of another model are dropped."""
        if earlier is None or not self.frames.is_like(earlier.frames):
            return self
        faded = earlier.recent.weighted(np.exp(-self.distinct.sum() / WINDOW))
        return Statistics(
            frames=earlier.frames.merge(self.frames),
            distinct=earlier.distinct + self.distinct,
            blank=earlier.blank + self.blank,
            frozen=earlier.frozen + self.frozen,
            recent=faded.merge(self.recent),
            peak=max(earlier.peak, self.peak),
        )

    def after_pack(self, earlier: "Statistics | None") -> "Statistics":
        """Join a pack's to those of its device's earlier packs, whose `recent` it carries on."""
        return self.after(earlier).model_copy(update={"recent": self.recent})

    def rounded(self) -> "Statistics":
        """Return them in single precision, as they are stored."""
        rounded = {"frames": self.frames.rounded(), "recent": self.recent.rounded()}
        return self.model_copy(update=rounded)

    def restarted(self) -> "Statistics":
        """Return what carries over to the next pack: only the recent frames."""
        return Statistics(
            frames=self.frames.weighted(0),
            distinct=0 * self.distinct,
            blank=0,
            frozen=0,
            recent=self.recent,
            peak=0,
        )


def joined(
    later: Mapping[str, Statistics], earlier: Mapping[str, Statistics]
) -> dict[str, Statistics]:
    """Join each camera's statistics to those of its frames before."""
    return {**earlier, **{name: own.after(earlier.get(name)) for name, own in later.items()}}
