"""What one method and seed scored, and the figures that the papers derive from that."""

from statistics import mean

from edgecdl_runtime.system.records import Record


class Scores(Record):
    """On every domain, in order."""

    accuracy: list[float]
    balanced: list[float]  # the mean of the classes' recalls
    calibration_error: list[float]
    intervals: list[tuple[float, float] | None]  # that the project prints, from its guard images


class Stage(Scores):
    seen: int  # domains so far
    version: int  # current after the round
    refused: list[str]  # the gate's reasons
    if_accepted: Scores | None = None  # a refused candidate's
    seconds: float


class Run(Record):
    method: str
    seed: int
    stages: list[Stage]

    @property
    def last(self) -> float:
        """A_B: the mean over domains of the accuracy after the last round."""
        return mean(self.stages[-1].accuracy)

    @property
    def average(self) -> float | None:
        """Ā: the mean over rounds of the accuracy on the domains seen so far."""
        if self._pooled:
            return None
        return mean(mean(stage.accuracy[: stage.seen]) for stage in self.stages)

    @property
    def forgetting(self) -> float | None:
        """The mean over earlier domains of their best accuracy once seen, less their last."""
        if self._pooled:
            return None
        *earlier, final = self.stages
        return mean(
            max(stage.accuracy[domain] for stage in earlier[domain:]) - final.accuracy[domain]
            for domain in range(len(earlier))
        )

    @property
    def first_loss(self) -> float | None:
        """What the first domain has lost since the first round."""
        return None if self._pooled else self.stages[0].accuracy[0] - self.stages[-1].accuracy[0]

    @property
    def _pooled(self) -> bool:
        return len(self.stages) == 1
