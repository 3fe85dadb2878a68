"""What a version holds, in memory. Images and labels are the library's."""

from dataclasses import dataclass, field

from edgecdl.methods.jobs import Expert
from edgecdl.model.student import Model
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Gmm

Best = dict[int, int]  # by guard image's key, the class that the best earlier version gave it


@dataclass
class State:
    """Before the first round it has no domain and no GMM, and its head has no class."""

    model: Model
    domains: dict[str, Best] = field(default_factory=dict)
    experts: dict[str, Expert] = field(default_factory=dict)
    gmm: Gmm | None = None
    covariance: ResidualCovariance | None = None
    unknown_above: float = 0.0  # the novelty past which an image is called unknown

    def known(self) -> tuple[Gmm, ResidualCovariance]:
        """Return how the known images' embeddings lie. Every version has this."""
        assert self.gmm is not None
        assert self.covariance is not None
        return self.gmm, self.covariance
