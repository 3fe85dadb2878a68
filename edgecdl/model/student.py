"""The one model that every method updates: a backbone, a unit embedding and a cosine head."""

import hashlib

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from edgecdl.model.backbone import Weights, build
from edgecdl.model.head import Head
from edgecdl.model.spec import Backbone


class Model(nn.Module):
    """Maps images (N, S, S, 3) with values from 0 to 255 to logits (N, C) and embeddings (N, D).

    It stays in evaluation mode, in training too. So BatchNorm keeps its pretrained statistics,
    which makes a task vector a matter of parameters alone, and one model right for all domains.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, weights: Weights, head: Head | None = None) -> None:
        super().__init__()
        self.spec = backbone
        self.backbone = build(backbone, weights)
        self.head = head or Head(backbone.width)
        for name, values in (("mean", backbone.mean), ("std", backbone.std)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def embed(self, image: Tensor) -> Tensor:
        features = self.backbone((image.float().permute(0, 3, 1, 2) - self.mean) / self.std)
        return normalize(features.float(), dim=-1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        embedding = self.embed(image)
        return self.head(embedding), embedding

    def digest(self) -> str:
        """Return the model's hash, which changes with any weight."""
        digest = hashlib.sha256()
        for name, tensor in self.state_dict().items():
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
        return digest.hexdigest()
