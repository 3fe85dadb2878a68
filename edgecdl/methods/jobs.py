"""What a method is given. It updates the model in place, and never sees the guard set."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from edgecdl.config import Config
from edgecdl.data.sets import Images, Labelled
from edgecdl.model.backbone import Weights
from edgecdl.model.student import Model
from edgecdl_runtime.statistics.gmm import Gmm


@dataclass(frozen=True)
class Expert:
    """What Duct keeps of a labelled domain, on the CPU."""

    task_vector: Weights  # as merged: α_φ · Sim · (φ_t − φ₀)
    labels: Tensor  # (L,) the domain's classes, ascending
    centres: Tensor  # (L, D) their mean embeddings under φ₀
    images: int  # how many images it has learnt from


@dataclass(frozen=True)
class LearnJob:
    model: Model
    domain: str
    data: Labelled
    replay: Labelled
    replay_weights: Tensor  # how often each replay image is to be drawn
    pretrained: Weights
    experts: dict[str, Expert]  # by domain; updated in place
    config: Config
    weights: Tensor | None = None  # how often each image of `data` is to be drawn, if not alike


@dataclass(frozen=True)
class AdaptJob:
    model: Model
    images: Images
    labels: Tensor  # pseudo-labels
    confidence: Tensor  # that each of them is right
    weights: Tensor  # how much of the field's stream each image stands for; 1 on average
    replay: Labelled
    replay_weights: Tensor  # how often each replay image is to be drawn
    gmm: Gmm
    config: Config


Job = TypeVar("Job", LearnJob, AdaptJob)
