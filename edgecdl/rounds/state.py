"""What a version holds, in memory."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from edgecdl.data.duplicates import Lookalikes
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.jobs import Expert
from edgecdl.model.student import Model
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Gmm


def _no_numbers() -> Tensor:
    return torch.empty(0, dtype=torch.long)


@dataclass(frozen=True)
class Domain:
    """What is remembered of one domain."""

    replay: Labelled
    trusted: Tensor  # for each replay image, whether the user gave its label, not the model
    guard: Labelled
    held_back: Images  # of its latest unlabelled stream, and not trained on
    guard_groups: Tensor = field(default_factory=_no_numbers)  # groups that guard images are from
    trained: Tensor = field(default_factory=_no_numbers)  # fingerprints of images trained on
    best: Tensor = field(default_factory=_no_numbers)  # the best earlier predictions on `guard`

    @classmethod
    def empty(cls, size: int) -> "Domain":
        none = Labelled.empty(size)
        return cls(none, torch.empty(0, dtype=torch.bool), none, none.images)


@dataclass
class State:
    """Before the first round it has no domain and no GMM, and its head has no class."""

    model: Model
    domains: dict[str, Domain] = field(default_factory=dict)
    experts: dict[str, Expert] = field(default_factory=dict)
    gmm: Gmm | None = None
    covariance: ResidualCovariance | None = None
    unknown_above: float = 0.0  # the novelty past which an image is called unknown

    def known(self) -> tuple[Gmm, ResidualCovariance]:
        """Return how the known images' embeddings lie. Every version has this."""
        assert self.gmm is not None
        assert self.covariance is not None
        return self.gmm, self.covariance

    def domain(self, name: str) -> Domain:
        return self.domains.get(name) or Domain.empty(self.model.spec.image_size)

    def replay(self) -> Labelled:
        return self._join([domain.replay for domain in self.domains.values()])

    def trusted(self) -> Tensor:
        """Return which images of `replay` have labels that the user gave."""
        flags = [domain.trusted for domain in self.domains.values()]
        return torch.cat([torch.empty(0, dtype=torch.bool), *flags])

    def guard(self) -> Labelled:
        return self._join([domain.guard for domain in self.domains.values()])

    def labelled(self) -> Labelled:
        """Return the stored images whose labels the user gave."""
        return Labelled.join([self.guard(), self.replay()[self.trusted()]])

    def trained_on(self, images: Images) -> Tensor:
        """Return which of the images any round has trained on, or resemble a replay image."""
        learnt = torch.cat([_no_numbers(), *(domain.trained for domain in self.domains.values())])
        return torch.isin(images.fingerprints, learnt) | Lookalikes(images).of(self.replay().images)

    def _join(self, parts: list[Labelled]) -> Labelled:
        return Labelled.join([Labelled.empty(self.model.spec.image_size), *parts])
